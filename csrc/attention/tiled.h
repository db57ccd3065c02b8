// Attention for many rows. A task packs each block of K and V once, then runs every tile of its rows over it.
// A tile keeps one query row in each lane, so the softmax and the mask never combine lanes.
#pragma once

#include "attention/products.h"
#include "attention/softmax.h"
#include "simd/transpose.h"

namespace sofa::SOFA_ISA {

struct Tile {
  Floats maximum[kTileVectors], sum[kTileVectors];
  Ints begin[kTileVectors], end[kTileVectors];  // the keys that each row sees in this pass
  Floats log2_weight[kTileVectors];             // -inf for a row that sees none
  Range seen_by_any, seen_by_all;               // among the rows that see some
  int first_row, row_count, vectors;
  Floats *queries, *weighted;  // [word][vectors] and [d][vectors]
};

// The parts of a task's scratch memory, as byte offsets.
struct TiledScratch {
  TiledScratch(int dim, int row_count)
      : tile_count((row_count + kTileRows - 1) / kTileRows), tile_vectors(padded_words(dim) * kTileVectors) {
    const auto take = [&](size_t size) { return (bytes += size) - size; };
    const size_t panel_bytes = padded_words(dim) / kPanelWords * kPanelStride * sizeof(float);
    packed_keys = take(panel_bytes);
    value_panels = take(panel_bytes);
    scores = take(kBlockKeys * kTileVectors * sizeof(Floats));
    tile_data = take(tile_count * 2 * tile_vectors * sizeof(Floats));
    tiles = take(tile_count * sizeof(Tile));
  }

  int tile_count, tile_vectors;
  size_t bytes = 0, packed_keys, value_panels, scores, tile_data, tiles;
};

template <class Format>
class TiledAttention {
 public:
  TiledAttention(const TaskView& view, void* scratch)
      : view_(view),
        scaling_(view.args),
        layout_(view.dim, view.task.row_count),
        scratch_(static_cast<char*>(scratch)),
        words_((view.dim + kPerWord - 1) / kPerWord) {}

  void run() {
    Tile* const tiles = at<Tile>(layout_.tiles);
    const int tile_count = layout_.tile_count;
    for (int t = 0; t < tile_count; ++t) start(tiles[t], t);

    for (int p = 0; p < view_.sequence.pass_count; ++p) {
      const Pass& pass = view_.sequence.passes[p];
      const Range share = view_.share(pass);
      if (is_empty(share)) continue;
      for (int t = 0; t < tile_count; ++t) load_ranges(tiles[t], pass);

      for (int block = round_down(share.begin, kBlockKeys); block < share.end; block += kBlockKeys) {
        pack_block<Format>(view_, pass, block, in_block(share, block), at<float>(layout_.packed_keys),
                           at<float>(layout_.value_panels));
        for (int t = 0; t < tile_count; ++t) {
          Tile& tile = tiles[t];
          if (tile.vectors == 1) attend<1>(tile, block);
          if (tile.vectors == 2) attend<2>(tile, block);
          if (tile.vectors == 3) attend<3>(tile, block);
        }
      }
    }
    for (int t = 0; t < tile_count; ++t) finish(tiles[t]);
  }

 private:
  static constexpr int kPerWord = Format::kPerWord;

  template <class Part>
  Part* at(size_t offset) const {
    return reinterpret_cast<Part*>(scratch_ + offset);
  }

  static Range in_block(Range keys, int block) {
    return overlap({keys.begin - block, keys.end - block}, {0, kBlockKeys});
  }

  // Lanes past a tile's last row repeat it, and are never written out.
  static int row_in_lane(const Tile& tile, int v, int lane) {
    return tile.first_row + lesser(v * kLanes + lane, tile.row_count - 1);
  }

  void start(Tile& tile, int index) const {
    tile.first_row = index * kTileRows;
    tile.row_count = lesser(kTileRows, view_.task.row_count - tile.first_row);
    tile.vectors = (tile.row_count + kLanes - 1) / kLanes;
    tile.queries = at<Floats>(layout_.tile_data) + 2 * index * layout_.tile_vectors;
    tile.weighted = tile.queries + layout_.tile_vectors;
    __builtin_memset(tile.weighted, 0, padded_words(view_.dim) * tile.vectors * sizeof(Floats));
    for (int v = 0; v < tile.vectors; ++v) {
      tile.maximum[v] = splat(kNoMaximum);
      tile.sum[v] = Floats{};
      Format::with_input(view_.args.dtype, [&](auto element) { load_queries<decltype(element)>(tile, v); });
    }
  }

  template <class Element>
  void load_queries(const Tile& tile, int v) const {
    const Element* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = view_.query<Element>(row_in_lane(tile, v, lane));
    for (int word = 0; word < padded_words(words_); word += kLanes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) square[lane] = Format::load_words(rows[lane], word, view_.dim);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) {
        tile.queries[(word + i) * tile.vectors + v] = Format::kScaledQueries ? square[i] * scaling_.scale : square[i];
      }
    }
  }

  void load_ranges(Tile& tile, const Pass& pass) const {
    tile.seen_by_any = kEmptyRange;
    tile.seen_by_all = {0, INT32_MAX};
    for (int v = 0; v < tile.vectors; ++v) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const Range visible = view_.visible(pass, row_in_lane(tile, v, lane));
        tile.begin[v][lane] = visible.begin;
        tile.end[v][lane] = visible.end;
        tile.log2_weight[v][lane] = is_empty(visible) ? -kInfinity : pass.log2_weight;
        if (is_empty(visible)) continue;
        tile.seen_by_any = hull(tile.seen_by_any, visible);
        tile.seen_by_all = overlap(tile.seen_by_all, visible);
      }
    }
  }

  template <int kVectors>
  void attend(Tile& tile, int block) const {
    const Range seen = in_block(tile.seen_by_any, block);
    if (is_empty(seen)) return;
    const Range keys{round_down(seen.begin, kPerWord), round_up(seen.end, kPerWord)};
    Floats* const scores = at<Floats>(layout_.scores);

    multiply_keys<Format, kVectors>(at<float>(layout_.packed_keys), keys, tile.queries, words_, scaling_.scale, scores);
    if (scaling_.cap) cap(scores + keys.begin * kVectors, scores + keys.end * kVectors);

    // Only the keys on either side of those that every row sees need a mask.
    Range unmasked = overlap(in_block(tile.seen_by_all, block), keys);
    if (is_empty(unmasked)) unmasked = {keys.end, keys.end};
    mask<kVectors>(tile, block, {keys.begin, unmasked.begin}, scores);
    mask<kVectors>(tile, block, {unmasked.end, keys.end}, scores);

    Floats decay[kVectors];
    weigh<kVectors>(tile, keys, scores, decay);
    multiply_values<Format, kVectors>(at<float>(layout_.value_panels), {keys.begin / kPerWord, keys.end / kPerWord},
                                      scores, decay, view_.dim, tile.weighted);
  }

  void cap(Floats* first, Floats* last) const {
    const ScoreScale scaling = scaling_;
    for (Floats* score = first; score < last; ++score) *score = scaling.capped(*score);
  }

  template <int kVectors>
  static SOFA_INLINE void mask(const Tile& tile, int block, Range keys, Floats* scores) {
    for (int key = keys.begin; key < keys.end; ++key) {
      const Ints index = Ints{} + (block + key);
      SOFA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats& score = scores[key * kVectors + v];
        score = masked(score, index, tile.begin[v], tile.end[v]);
      }
    }
  }

  // Turns scores into words of weights, in place, and updates the tile's running softmax.
  template <int kVectors>
  static SOFA_INLINE void weigh(Tile& tile, Range keys, Floats* scores, Floats* decay) {
    Floats highest[kVectors], shift[kVectors], sum[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) highest[v] = splat(-kInfinity);
    for (int key = keys.begin; key < keys.end; ++key) {
      SOFA_UNROLL
      for (int v = 0; v < kVectors; ++v) highest[v] = max(highest[v], scores[key * kVectors + v]);
    }
    for (int v = 0; v < kVectors; ++v) {
      const Rescale rescale = raise_maximum(tile.maximum[v], highest[v], tile.log2_weight[v]);
      decay[v] = rescale.decay;
      shift[v] = rescale.shift;
    }
    for (int word = keys.begin / kPerWord; word < keys.end / kPerWord; ++word) {
      SOFA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Floats weights[kPerWord];
        for (int i = 0; i < kPerWord; ++i) {
          weights[i] = exp2(scores[(word * kPerWord + i) * kVectors + v] - shift[v]);
          sum[v] += weights[i];
        }
        scores[word * kVectors + v] = Format::join(weights);
      }
    }
    for (int v = 0; v < kVectors; ++v) tile.sum[v] = fma(tile.sum[v], decay[v], sum[v]);
  }

  void finish(const Tile& tile) const {
    const int stride = padded_words(view_.dim);
    float* const rows = at<float>(layout_.packed_keys);  // free now, and larger than kLanes rows
    for (int v = 0; v < tile.vectors; ++v) {
      for (int d = 0; d < view_.dim; d += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = tile.weighted[(d + i) * tile.vectors + v];
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane) store(rows + lane * stride + d, square[lane]);
      }
      for (int lane = 0; lane < lesser(kLanes, tile.row_count - v * kLanes); ++lane) {
        view_.finish(row_in_lane(tile, v, lane), rows + lane * stride, tile.maximum[v][lane], tile.sum[v][lane]);
      }
    }
  }

  const TaskView& view_;
  const ScoreScale scaling_;
  const TiledScratch layout_;
  char* const scratch_;
  const int words_;  // in a query or a key
};

}  // namespace sofa::SOFA_ISA
