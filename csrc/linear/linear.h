// A linear layer for the few rows of a VDD decode step. It serves the Python package and is not in the public header.
#pragma once

#include "sofa_kernels/base.h"

// out[rows, outputs] = x[rows, inputs] * weight[outputs, inputs]^T + bias[outputs], summed in float32.
//
// Each weight is fetched from memory once for all rows. The arrays are contiguous and of one dtype, `bias` may be
// null, and `out` overlaps no input. `threads` 0 is OpenMP's default; the result does not depend on it.
SOFA_API sofa_status sofa_linear_cpu(sofa_dtype dtype, const void* x, const void* weight, const void* bias, void* out,
                                     int64_t rows, int64_t inputs, int64_t outputs, int32_t threads);
