// Checks of the C API's arguments. The contents of span and id tables are checked as the plan reads them.
#pragma once

#include "sofa_kernels/attention.h"

namespace sofa {

void check_dtype_and_threads(sofa_dtype dtype, int32_t threads);

void check_attention_arguments(const sofa_attention_args& args);

}  // namespace sofa
