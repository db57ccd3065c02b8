// Lets the AVX-512 levels run, slowly, on an AVX2 machine. SOFA_EMULATE_AVX512 includes this before each of their
// sources. The arithmetic is SIMDe's; the conversions, which Debian 12's SIMDe lacks, are two AVX2 halves.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>

// Out of line, or the unrolled kernels would take minutes to compile.
#define SOFA_EMULATED static __attribute__((noinline, unused))

namespace emulated {

template <class Whole, class Half>
union Split {
  Whole whole;
  Half half[2];
};

SOFA_EMULATED __m512 fmadd(__m512 a, __m512 b, __m512 c) { return simde_mm512_fmadd_ps(a, b, c); }
SOFA_EMULATED __m512 dpbf16(__m512 c, __m512bh a, __m512bh b) {
  return simde_mm512_dpbf16_ps(c, (simde__m512bh)a, (simde__m512bh)b);
}

SOFA_EMULATED __m512 cvtph(__m256i x) {
  const Split<__m256i, __m128i> from{x};
  Split<__m512, __m256> to;
  for (int i = 0; i < 2; ++i) to.half[i] = _mm256_cvtph_ps(from.half[i]);
  return to.whole;
}

SOFA_EMULATED __m512i cvtepu16(__m256i x) {
  const Split<__m256i, __m128i> from{x};
  Split<__m512i, __m256i> to;
  for (int i = 0; i < 2; ++i) to.half[i] = _mm256_cvtepu16_epi32(from.half[i]);
  return to.whole;
}

template <int kRounding>
SOFA_EMULATED __m256i cvtps(__m512 x) {
  const Split<__m512, __m256> from{x};
  return _mm256_set_m128i(_mm256_cvtps_ph(from.half[1], kRounding), _mm256_cvtps_ph(from.half[0], kRounding));
}

}  // namespace emulated

#undef _mm512_cmp_ps_mask
#undef _mm512_cvtps_ph
#define _mm512_cmp_ps_mask simde_mm512_cmp_ps_mask
#define _mm512_cvtepu16_epi32 emulated::cvtepu16
#define _mm512_cvtph_ps emulated::cvtph
#define _mm512_cvtps_ph(x, rounding) emulated::cvtps<rounding>(x)
#define _mm512_dpbf16_ps emulated::dpbf16
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps

#define __AVX512F__ 1
#define __AVX512BW__ 1
#define __AVX512DQ__ 1
#ifdef SOFA_EMULATE_BF16
#define __AVX512BF16__ 1
#endif
