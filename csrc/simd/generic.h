// Four lanes on any processor: NEON on 64-bit Arm, the compiler's own vectors elsewhere.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define SOFA_LANES 4
#include "types.h"

namespace sofa::SOFA_ISA {

SOFA_INLINE Words widen(const void* from) { return __builtin_convertvector(read<Halves>(from), Words); }

SOFA_INLINE Floats load(const BFloat16* from) { return (Floats)(widen(from) << 16); }

#ifdef __aarch64__

constexpr int kRegisters = 32;

SOFA_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SOFA_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
SOFA_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
SOFA_INLINE uint32_t true_lanes(Ints mask) { return vaddvq_u32((uint32x4_t)(mask & Ints{1, 2, 4, 8})); }

SOFA_INLINE Floats load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
SOFA_INLINE void store(Float16* to, Floats x) { write(to, vcvt_f16_f32(x)); }

#else

constexpr int kRegisters = 16;

SOFA_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
SOFA_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
SOFA_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }
SOFA_INLINE uint32_t true_lanes(Ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

// Neither conversion computes with a float32 denormal, so both hold under flush-to-zero.
constexpr uint32_t kExponentGap = (127u - 15u) << 23;

SOFA_INLINE Floats load(const Float16* from) {
  const Words half = widen(from), magnitude = half & 0x7fffu;
  const Words normal = (magnitude << 13) + kExponentGap;
  const Words denormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
  const Words bits = magnitude < 0x400u ? denormal : magnitude < 0x7c00u ? normal : normal + kExponentGap;
  return (Floats)(bits | (half & 0x8000u) << 16);
}

SOFA_INLINE void store(Float16* to, Floats x) {
  const Words magnitude = (Words)x & 0x7fffffffu;
  const Floats size = (Floats)magnitude;
  const Words normal = (magnitude - kExponentGap + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  const Words denormal = (Words)(size + 0.5f) & 0x7ffu;  // one ulp of 0.5 is float16's smallest denormal
  const Words beyond = size == size ? Words{} + 0x7c00u : Words{} + 0x7e00u;
  const Words half = size < 0x1p-14f ? denormal : size < 65536.0f ? normal : beyond;
  write(to, __builtin_convertvector(half | ((Words)x >> 16 & 0x8000u), Halves));
}

#endif

SOFA_INLINE uint32_t lanes_greater(Floats a, Floats b) { return true_lanes(a > b); }
SOFA_INLINE uint32_t lanes_at_least(Floats a, Floats b) { return true_lanes(a >= b); }
SOFA_INLINE uint32_t lanes_equal(Floats a, Floats b) { return true_lanes(a == b); }

}  // namespace sofa::SOFA_ISA
