// AVX-512 F, BW, DQ and VL, with the BF16 dot product where the level has it.
#pragma once

// GCC 12 warns about the "undefined" operands inside its own intrinsics.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define SOFA_LANES 16
#include "types.h"

namespace sofa::SOFA_ISA {

constexpr int kRegisters = 32;

SOFA_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SOFA_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
SOFA_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }

SOFA_INLINE uint32_t lanes_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
SOFA_INLINE uint32_t lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
SOFA_INLINE uint32_t lanes_equal(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }

SOFA_INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
SOFA_INLINE Floats load(const BFloat16* from) {
  return (Floats)((Words)_mm512_cvtepu16_epi32(read<__m256i>(from)) << 16);
}

SOFA_INLINE void store(Float16* to, Floats x) { write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#ifdef __AVX512BF16__
#define SOFA_BF16_DOT 1

// Each lane of a and b holds two bfloat16: c + a.low * b.low + a.high * b.high.
SOFA_INLINE Floats dot_pairs(Floats a, Floats b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif

}  // namespace sofa::SOFA_ISA
