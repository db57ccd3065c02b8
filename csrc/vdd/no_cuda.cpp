// Takes the place of cuda/ in a build without nvcc.
#include "common/status.h"
#include "vdd/kernels.h"

namespace sofa::cuda {

void vdd_check_device() {
  fail(SOFA_UNSUPPORTED, "the native library was built without CUDA; put nvcc on PATH and install again");
}

size_t vdd_logits_workspace(int64_t, int64_t) { return 0; }
size_t vdd_sample_workspace(int64_t, int64_t) { return 0; }

void vdd_launch(const vdd::Problem&, void*, void*) { vdd_check_device(); }

}  // namespace sofa::cuda
