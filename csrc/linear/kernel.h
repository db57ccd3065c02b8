#pragma once

#include "common/cpu_level.h"
#include "sofa_kernels/base.h"

namespace sofa {

struct LinearArgs {
  sofa_dtype dtype;
  const void *x, *weight, *bias;
  void* out;
  int64_t rows, inputs, outputs;
};

// Fills columns [first, last) of every row.
SOFA_DECLARE_PER_LEVEL(void linear_columns(const LinearArgs& args, int64_t first, int64_t last))

}  // namespace sofa
