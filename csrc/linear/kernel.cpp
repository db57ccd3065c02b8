// One instruction-set level's linear layer. It is bound by memory, so the rows after the first are nearly free.
#include "linear/kernel.h"

#include "simd/simd.h"

namespace sofa::SOFA_ISA {
namespace {

constexpr int kColumns = 4;  // With three rows, 12 sums and their operands fill AVX2's 16 registers.

template <int kRows, class Element>
void block(const LinearArgs& args, int64_t row, int64_t column, int count) {
  const int64_t inputs = args.inputs;
  const Element* x = static_cast<const Element*>(args.x) + row * inputs;
  const Element* weights[kColumns];  // A short block repeats its first column.
  for (int c = 0; c < kColumns; ++c) {
    weights[c] = static_cast<const Element*>(args.weight) + (column + (c < count ? c : 0)) * inputs;
  }

  Floats sums[kRows][kColumns] = {};
  const auto accumulate = [&](int64_t at, auto fetch) __attribute__((always_inline)) {
    Floats xs[kRows];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) xs[r] = fetch(x + r * inputs + at);
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) {
      const Floats weight = fetch(weights[c] + at);
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[r][c] = fma(xs[r], weight, sums[r][c]);
    }
  };
  // The rows of a weight are too short for the hardware prefetcher, so the next block is asked for as one stream.
  const uintptr_t next_block = reinterpret_cast<uintptr_t>(weights[0]) + kColumns * inputs * sizeof(Element);
  int64_t at = 0;
  for (; at + kLanes <= inputs; at += kLanes) {
    for (size_t byte = 0; byte < kColumns * kLanes * sizeof(Element); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_block + kColumns * at * sizeof(Element) + byte));
    }
    accumulate(at, [](const Element* from) { return load(from); });
  }
  if (at < inputs) accumulate(at, [&](const Element* from) { return load(from, static_cast<int>(inputs - at)); });

  const Floats bias = args.bias ? load(static_cast<const Element*>(args.bias) + column, count) : Floats{};
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
    Floats totals = {};
#pragma GCC unroll 4
    for (int c = 0; c < kColumns; ++c) totals[c] = reduce_sum(sums[r][c]);
    store(static_cast<Element*>(args.out) + (row + r) * args.outputs + column, totals + bias, count);
  }
}

template <class Element>
void columns_of(const LinearArgs& args, int64_t first, int64_t last) {
  for (int64_t column = first; column < last; column += kColumns) {
    const int count = last - column < kColumns ? static_cast<int>(last - column) : kColumns;
    int64_t row = 0;
    for (; row + 3 <= args.rows; row += 3) block<3, Element>(args, row, column, count);
    if (args.rows - row == 2) block<2, Element>(args, row, column, count);
    if (args.rows - row == 1) block<1, Element>(args, row, column, count);
  }
}

}  // namespace

void linear_columns(const LinearArgs& args, int64_t first, int64_t last) {
  if (args.dtype == SOFA_FLOAT32) return columns_of<float>(args, first, last);
  if (args.dtype == SOFA_FLOAT16) return columns_of<Float16>(args, first, last);
  columns_of<BFloat16>(args, first, last);
}

}  // namespace sofa::SOFA_ISA
