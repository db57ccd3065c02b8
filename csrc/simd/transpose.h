// Transposes of kLanes vectors, as a butterfly of two-vector shuffles.
#pragma once

#include <utility>

#include "simd.h"

namespace sofa::SOFA_ISA {

// Lanes of a then of b, alternating every kWidth lanes: the even groups of both, or with kOdd their odd groups.
template <int kWidth, bool kOdd, int... kLane>
SOFA_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kLane + (kLane & kWidth ? kLanes - kWidth : 0) + kOdd * kWidth)...);
#else
  return __builtin_shuffle(a, b, Ints{(kLane + (kLane & kWidth ? kLanes - kWidth : 0) + kOdd * kWidth)...});
#endif
}

template <int kWidth>
SOFA_INLINE void exchange(Floats& a, Floats& b) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const Floats even = interleave<kWidth, false>(a, b, lanes);
  b = interleave<kWidth, true>(a, b, lanes);
  a = even;
}

template <int kWidth = kLanes / 2>
SOFA_INLINE void transpose(Floats (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (!(row & kWidth)) exchange<kWidth>(rows[row], rows[row | kWidth]);
  }
  if constexpr (kWidth > 1) transpose<kWidth / 2>(rows);
}

// Lane i of the result is the sum of rows[i]. Overwrites rows.
template <int kWidth = kLanes / 2>
SOFA_INLINE Floats sum_each(Floats (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kWidth; ++row) {
    exchange<kWidth>(rows[row], rows[row + kWidth]);
    rows[row] += rows[row + kWidth];
  }
  if constexpr (kWidth > 1) return sum_each<kWidth / 2>(rows);
  return rows[0];
}

}  // namespace sofa::SOFA_ISA
