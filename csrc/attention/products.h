// The two matrix products of a tile. Lanes are query rows in both, so each step multiplies a few broadcast words of
// K or V by kVectors vectors of rows:
//
//   scores[key][row]   = sum over d    of K[key][d] * queries[d][row]
//   weighted[d][row]  += sum over keys of V[key][d] * weights[key][row]
#pragma once

#include "attention/operands.h"

namespace sofa::SOFA_ISA {

constexpr int kTileVectors = 3;
constexpr int kTileRows = kTileVectors * kLanes;

// Sums held in registers: 4 x 3 of 16, or 8 x 3 of 32. Narrower tiles go taller, to cover the instruction's latency.
template <class Format, int kVectors>
struct Sums {
  static constexpr int kHeight = kRegisters >= 32 || kVectors == 1 ? 8 : 4;
  Floats at[kHeight][kVectors] = {};

  SOFA_INLINE void add_products(const float* words, int64_t word_stride, const Floats* rows) {
    Floats held[kVectors];
    SOFA_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = rows[v];
    SOFA_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      const Floats word = Format::broadcast(words + i * word_stride);
      SOFA_UNROLL
      for (int v = 0; v < kVectors; ++v) at[i][v] = Format::multiply_add(word, held[v], at[i][v]);
    }
  }

  template <class Body>
  SOFA_INLINE void for_each(Body body) const {
    SOFA_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      SOFA_UNROLL
      for (int v = 0; v < kVectors; ++v) body(i, v, at[i][v]);
    }
  }
};

// Also writes meaningless scores for the keys that round `keys` out to whole register blocks.
template <class Format, int kVectors>
__attribute__((noinline)) void multiply_keys(const float* packed_keys, Range keys, const Floats* queries, int words,
                                             float scale, Floats* scores) {
  constexpr int kHeight = Sums<Format, kVectors>::kHeight;
  const int stride = padded_words(words);
  for (int key = round_down(keys.begin, kHeight); key < keys.end; key += kHeight) {
    Sums<Format, kVectors> sums;
    const float* word = packed_keys + key * stride;
    for (const Floats* rows = queries; rows != queries + words * kVectors; rows += kVectors, ++word) {
      sums.add_products(word, stride, rows);
    }
    sums.for_each([&](int i, int v, Floats sum) {
      scores[(key + i) * kVectors + v] = Format::kScaledQueries ? sum : sum * scale;
    });
  }
}

// A block is summed from zero and then added, which keeps long rows accurate and makes the rescale free.
template <class Format, int kVectors>
__attribute__((noinline)) void multiply_values(const float* value_panels, Range words, const Floats* weights,
                                               const Floats* decay, int dim, Floats* __restrict weighted) {
  constexpr int kHeight = Sums<Format, kVectors>::kHeight;
  for (int d = 0; d < dim; d += kHeight) {
    Sums<Format, kVectors> sums;
    const float* panel = value_panels + panel_offset(words.begin, d);
    const Floats* const end = weights + words.end * kVectors;
    for (const Floats* rows = weights + words.begin * kVectors; rows != end; rows += kVectors, panel += kPanelWords) {
      sums.add_products(panel, 1, rows);
    }
    Floats* out = weighted + d * kVectors;
    sums.for_each([&](int i, int v, Floats sum) { out[i * kVectors + v] = fma(out[i * kVectors + v], decay[v], sum); });
  }
}

}  // namespace sofa::SOFA_ISA
