// The kernels behind the C entry points. They take checked, non-empty problems.
#pragma once

#include "common/cpu_level.h"
#include "vdd/rules.h"

namespace sofa {

SOFA_DECLARE_PER_LEVEL(void vdd_logits(const vdd::Problem& problem, int threads);
                       void vdd_sample(const vdd::Problem& problem, int threads, void* workspace);
                       size_t vdd_sample_workspace(int64_t batch, int64_t vocab, int threads))

namespace cuda {

void vdd_check_device();
size_t vdd_logits_workspace(int64_t batch, int64_t vocab);
size_t vdd_sample_workspace(int64_t batch, int64_t vocab);
void vdd_launch(const vdd::Problem& problem, void* stream, void* workspace);

}  // namespace cuda
}  // namespace sofa
