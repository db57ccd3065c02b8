// Vector types of one level, given its kLanes. Operators, comparisons and ?: come from the compiler.
#pragma once

#include <cstdint>

#include "elements.h"

#define SOFA_INLINE inline __attribute__((always_inline))

namespace sofa::SOFA_ISA {

constexpr int kLanes = SOFA_LANES;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// Unaligned, alias-safe moves of a whole value.
template <class Value>
SOFA_INLINE Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
SOFA_INLINE void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every value, -0 included, so this folds to a broadcast.
SOFA_INLINE Floats splat(float x) { return x - Floats{}; }

// The bfloat16 nearest to each lane (ties to even), in the lane's low half. A NaN stays a NaN.
SOFA_INLINE Words round_to_bfloat16(Floats x) {
  const Words bits = (Words)x;
  const Words rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return x == x ? rounded : Words{} + 0x7fc0u;
}

}  // namespace sofa::SOFA_ISA
