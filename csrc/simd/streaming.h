// Stores that go past the caches, so that the old contents of the memory are never read. Plain stores on Arm, whose
// cores do this by themselves.
#pragma once

#include "simd.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace sofa::SOFA_ISA {

constexpr int kCacheLineBytes = 64;

// `to` is aligned to a whole vector. 16 bytes at a time is as fast as memory, and every x86-64 has it.
SOFA_INLINE void stream(float* to, Floats x) {
#ifdef __x86_64__
#pragma GCC unroll 4
  for (int lane = 0; lane < kLanes; lane += 4)
    _mm_stream_ps(to + lane, __m128{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]});
#else
  store(to, x);
#endif
}

// Must come before another thread reads what was streamed.
SOFA_INLINE void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace sofa::SOFA_ISA
