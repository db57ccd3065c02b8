// The text that nvcc compiles, with this folder's headers in place of the toolkit's.
#include "vdd/cuda/launch.cu"

// A block starts with whatever an earlier one left in shared memory.
void emulated::scramble_shared_memory() {
  using namespace sofa::cuda;
  const auto scramble = [](auto&... variables) { (std::memset(&variables, 0xa5, sizeof variables), ...); };
  scramble(warp_values, histogram, few, found, kept);
}
