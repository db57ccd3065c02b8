// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define SOFA_LANES 8
#include "types.h"

namespace sofa::SOFA_ISA {

constexpr int kRegisters = 16;

SOFA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
SOFA_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
SOFA_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

SOFA_INLINE uint32_t lanes_greater(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)); }
SOFA_INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }
SOFA_INLINE uint32_t lanes_equal(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_EQ_OQ)); }

SOFA_INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
SOFA_INLINE Floats load(const BFloat16* from) {
  return (Floats)((Words)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16);
}

SOFA_INLINE void store(Float16* to, Floats x) { write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

}  // namespace sofa::SOFA_ISA
