// How a fuzz program fails: with the seed that repeats the fault.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "sofa_kernels.h"

inline unsigned seed;

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("seed %u, level %s: %s (last error: %s)\n", seed, sofa_cpu_level(), what, sofa_last_error());
  std::exit(1);
}
