// Attention for too few rows to fill a vector, as in a decode step. That is bound by memory, so K and V are read in
// place, once, with lanes along the head dim, and each product prefetches what the next one reads.
#pragma once

#include "attention/rows.h"
#include "attention/softmax.h"
#include "simd/transpose.h"

namespace sofa::SOFA_ISA {

constexpr int kStreamedRows = kLanes * 3 / 4;

constexpr bool is_streamed(int64_t rows, int dim) { return rows <= kStreamedRows && dim % kLanes == 0; }

struct StreamedRow {
  Floats query[SOFA_ATTENTION_MAX_HEAD_DIM / kLanes];
  Floats weighted[SOFA_ATTENTION_MAX_HEAD_DIM / kLanes], block_weighted[SOFA_ATTENTION_MAX_HEAD_DIM / kLanes];
  Floats scores[kBlockKeys / kLanes];
  Floats maximum, decay;  // the same in every lane
  Floats sum;             // spread over the lanes
};

template <class Element>
class StreamedAttention {
 public:
  StreamedAttention(const TaskView& view, void* scratch)
      : view_(view),
        scaling_(view.args),
        rows_(static_cast<StreamedRow*>(scratch)),
        row_count_(view.task.row_count),
        vectors_(view.dim / kLanes) {}

  void run() const {
    for (int r = 0; r < row_count_; ++r) start(rows_[r], view_.query<Element>(r));
    for (int p = 0; p < view_.sequence.pass_count; ++p) {
      const Pass& pass = view_.sequence.passes[p];
      const Range share = view_.share(pass);
      for (int block = round_down(share.begin, kBlockKeys); block < share.end; block += kBlockKeys) {
        const Range keys = overlap(share, {block, block + kBlockKeys});
        multiply_keys(pass, keys);
        for (int r = 0; r < row_count_; ++r) weigh(rows_[r], keys, view_.visible(pass, r), pass.log2_weight);
        multiply_values(pass, keys);
      }
    }
    for (int r = 0; r < row_count_; ++r) {
      const StreamedRow& row = rows_[r];
      view_.finish(r, reinterpret_cast<const float*>(row.weighted), row.maximum[0], reduce_sum(row.sum));
    }
  }

 private:
  // kLanes consecutive keys or values.
  struct Group {
    SOFA_INLINE Group(const KeyRows<Element>& source, int first) {
      SOFA_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = source[first + i];
    }

    const Element* rows[kLanes];
  };

  SOFA_INLINE void prefetch(const KeyRows<Element>& source, int first) const {
    for (int i = 0; i < kLanes; ++i) {
      const Element* row = source[first + i];
      for (int d = 0; d < view_.dim; d += kCacheLine / sizeof(Element)) __builtin_prefetch(row + d, 0, 2);
    }
  }

  void start(StreamedRow& row, const Element* query) const {
    for (int v = 0; v < vectors_; ++v) {
      row.query[v] = load(query + v * kLanes) * scaling_.scale;
      row.weighted[v] = row.block_weighted[v] = Floats{};
    }
    row.maximum = splat(kNoMaximum);
    row.sum = Floats{};
  }

  void multiply_keys(const Pass& pass, Range range) const {
    const KeyRows<Element> keys = view_.keys<Element>(pass), values = view_.values<Element>(pass);
    for (int first = range.begin, index = 0; first < range.end; first += kLanes, ++index) {
      const Group group(keys, first);
      prefetch(values, first);
      for (int r = 0; r < row_count_; ++r) {
        Floats sums[kLanes] = {};
        for (int v = 0; v < vectors_; ++v) {
          SOFA_UNROLL
          for (int i = 0; i < kLanes; ++i) sums[i] = fma(load(group.rows[i] + v * kLanes), rows_[r].query[v], sums[i]);
        }
        rows_[r].scores[index] = sum_each(sums);
      }
    }
  }

  void weigh(StreamedRow& row, Range keys, Range visible, float log2_weight) const {
    const Range seen = overlap(keys, visible);
    const int count = (keys.end - keys.begin + kLanes - 1) / kLanes;
    Floats highest = splat(-kInfinity), sum{};
    for (int index = 0; index < count; ++index) {
      Floats& score = row.scores[index];
      if (scaling_.cap) score = scaling_.capped(score);
      const Ints key = lane_indices() + (keys.begin + index * kLanes);
      score = masked(score, key, Ints{} + seen.begin, Ints{} + seen.end);
      highest = max(highest, score);
    }
    const Rescale rescale = raise_maximum(row.maximum, splat(reduce_max(highest)), splat(log2_weight));
    for (int index = 0; index < count; ++index) sum += row.scores[index] = exp2(row.scores[index] - rescale.shift);
    row.decay = rescale.decay;
    row.sum = fma(row.sum, row.decay, sum);
  }

  void multiply_values(const Pass& pass, Range range) const {
    const KeyRows<Element> keys = view_.keys<Element>(pass), values = view_.values<Element>(pass);
    for (int first = range.begin, index = 0; first < range.end; first += kLanes, ++index) {
      const Group group(values, first);
      prefetch(keys, first + kBlockKeys);
      for (int r = 0; r < row_count_; ++r) {
        Floats weights[kLanes];
        SOFA_UNROLL
        for (int i = 0; i < kLanes; ++i) weights[i] = splat(rows_[r].scores[index][i]);
        for (int v = 0; v < vectors_; ++v) {
          Floats sums[2] = {rows_[r].block_weighted[v], {}};  // two chains, to halve the latency
          SOFA_UNROLL
          for (int i = 0; i < kLanes; ++i) sums[i % 2] = fma(load(group.rows[i] + v * kLanes), weights[i], sums[i % 2]);
          rows_[r].block_weighted[v] = sums[0] + sums[1];
        }
      }
    }
    for (StreamedRow* row = rows_; row < rows_ + row_count_; ++row) {
      for (int v = 0; v < vectors_; ++v) {
        row->weighted[v] = fma(row->weighted[v], row->decay, row->block_weighted[v]);
        row->block_weighted[v] = Floats{};
      }
    }
  }

  const TaskView& view_;
  const ScoreScale scaling_;
  StreamedRow* const rows_;
  const int row_count_, vectors_;
};

}  // namespace sofa::SOFA_ISA
