// The vector layer, in namespace sofa::SOFA_ISA. The build compiles each kernel once per level, with
// -DSOFA_ISA=<level> and that level's flags.
//
// A level's header gives kLanes, kRegisters, fma, max, min, the 16-bit conversions, and lanes_greater,
// lanes_at_least and lanes_equal (bit i for lane i; false for a NaN). max(a, b) and min(a, b) keep a NaN in b;
// for one in a, levels differ.
//
// Code compiled per level must not share out-of-line inline functions (std::vector, std::sort) with other
// levels: the linker keeps one copy, which may use instructions that this processor lacks.
#pragma once

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#include "avx512.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include "avx2.h"
#else
#include "generic.h"
#endif

namespace sofa::SOFA_ISA {

constexpr uint32_t kAllLanes = (1u << kLanes) - 1;
constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504089f;

SOFA_INLINE uint32_t lanes_nan(Floats x) { return lanes_equal(x, x) ^ kAllLanes; }

SOFA_INLINE Ints lane_indices() {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(indices);
}

// Memory

SOFA_INLINE Floats load(const float* from) { return read<Floats>(from); }
SOFA_INLINE void store(float* to, Floats x) { write(to, x); }
SOFA_INLINE void store(BFloat16* to, Floats x) { write(to, __builtin_convertvector(round_to_bfloat16(x), Halves)); }

// The first `count` (0 to kLanes) elements, touching no others. The remaining lanes hold `fill`.
template <class Element>
SOFA_INLINE Floats load(const Element* from, int count, float fill = 0.0f) {
  Element padded[kLanes] = {};
  __builtin_memcpy(padded, from, count * sizeof(Element));
  return lane_indices() < count ? load(padded) : splat(fill);
}

template <class Element>
SOFA_INLINE void store(Element* to, Floats x, int count) {
  Element padded[kLanes];
  store(padded, x);
  __builtin_memcpy(to, padded, count * sizeof(Element));
}

SOFA_INLINE float to_float(float x) { return x; }
SOFA_INLINE float to_float(Float16 x) { return load(&x, 1)[0]; }
SOFA_INLINE float to_float(BFloat16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  return read<float>(&bits);
}

// Reductions, as a fixed tree

template <int kDistance = kLanes / 2, class Combine>
SOFA_INLINE float reduce(Floats x, Combine combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    Floats partner;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) partner[lane] = x[lane ^ kDistance];
    return reduce<kDistance / 2>(combine(x, partner), combine);
  }
}

SOFA_INLINE float reduce_sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

SOFA_INLINE float reduce_max(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Elementary functions

// 2^x for x <= 127, within 2e-7 of the result. Exactly 1 at 0, exactly 0 from -127 down, and NaN for a NaN.
SOFA_INLINE Floats exp2(Floats x) {
  const Floats shifter = splat(0x1.8p23f + 127.0f);  // adding it leaves round(x) + 127 in the low bits
  x = max(splat(-127.0f), x);
  const Floats shifted = x + shifter;
  const Floats fraction = x - (shifted - shifter);
  Floats power = fma(splat(0.00132647973f), fraction, splat(0.00967153826f));
  power = fma(power, fraction, splat(0.0555073382f));
  power = fma(power, fraction, splat(0.240222417f));
  power = fma(power, fraction, splat(0.693146977f));
  power = fma(power, fraction, splat(1.0f));
  return power * (Floats)((Words)shifted << 23);
}

// e^x for x <= 88. Rounding the exponent adds 1e-7 * |x| to exp2's relative error.
SOFA_INLINE Floats exp(Floats x) { return exp2(x * kLog2E); }

SOFA_INLINE Floats tanh(Floats x) {
  const Words sign = (Words)x & 0x80000000u;
  const Floats size = (Floats)((Words)x ^ sign), square = x * x;
  // The quotient cancels near zero, where a series takes over.
  Floats series = fma(splat(-0.00570473028f), square, splat(0.0206388688f));
  series = fma(series, square, splat(-0.0537396519f));
  series = fma(series, square, splat(0.133314415f));
  series = fma(series, square, splat(-0.333332819f));
  const Floats decay = exp2(size * (-2.0f * kLog2E));
  const Floats result = size < 0.625f ? fma(series * square, size, size) : (1.0f - decay) / (1.0f + decay);
  return (Floats)((Words)result | sign);
}

}  // namespace sofa::SOFA_ISA
