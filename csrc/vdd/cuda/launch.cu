// Sizes the teams and launches a kernel on the calling thread's current device.
#include <cuda_runtime.h>

#include <algorithm>

#include "common/status.h"
#include "vdd/cuda/kernels.cuh"
#include "vdd/kernels.h"

namespace sofa::cuda {
namespace {

constexpr int64_t kMaxTeamBlocks = 256;      // in one grid; it bounds the workspace
constexpr int64_t kMinTokensABlock = 16384;  // fewer are done sooner than a team can meet

struct Device {
  int index = -1, multiprocessors = 0;
  bool clusters = false, cooperative = false;
};

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  fail(SOFA_CUDA_ERROR, "the CUDA kernels cannot run: %s (%s; built with CUDA %d.%d)", cudaGetErrorString(error),
       cudaGetErrorName(error), CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

const Device& current_device() {
  thread_local Device last;
  int index;
  check(cudaGetDevice(&index));
  if (index != last.index) {
    // Code compiled for an older architecture has no cluster barrier, even when it runs on a GPU that does.
    cudaFuncAttributes kernel;
    check(cudaFuncGetAttributes(&kernel, sample_kernel));
    last = {index, attribute(cudaDevAttrMultiProcessorCount, index),
            kernel.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch, index),
            attribute(cudaDevAttrCooperativeLaunch, index) != 0};
  }
  return last;
}

int team_size(int64_t batch, int64_t vocab, int64_t blocks) {
  int size = kMaxTeamSize;
  while (size > 1 && (batch * size > blocks || size * kMinTokensABlock > vocab)) size /= 2;
  return size;
}

cudaError_t launch(const vdd::Problem& problem, const Teams& teams, void* stream) {
  cudaLaunchAttribute together{};
  if (teams.clustered) {
    together.id = cudaLaunchAttributeClusterDimension;
    together.val.clusterDim = {static_cast<unsigned>(teams.size), 1, 1};
  } else {
    together.id = cudaLaunchAttributeCooperative;
    together.val.cooperative = 1;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(problem.batch * teams.size));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &together;
  config.numAttrs = teams.size > 1;
  return cudaLaunchKernelEx(&config, problem.tokens ? sample_kernel : logits_kernel, problem, teams);
}

// Enough for any device.
template <class Page>
size_t workspace_bytes(int64_t batch, int64_t vocab) {
  const int size = team_size(batch, vocab, kMaxTeamBlocks);
  return size > 1 ? batch * size * sizeof(Mailbox<Page>) : 0;
}

}  // namespace

void vdd_check_device() { current_device(); }

size_t vdd_logits_workspace(int64_t batch, int64_t vocab) { return workspace_bytes<LogitsPage>(batch, vocab); }
size_t vdd_sample_workspace(int64_t batch, int64_t vocab) { return workspace_bytes<SamplePage>(batch, vocab); }

void vdd_launch(const vdd::Problem& problem, void* stream, void* workspace) {
  const Device& device = current_device();
  // One block a multiprocessor always fits, as a cooperative launch requires.
  const int64_t blocks = device.clusters || device.cooperative ? device.multiprocessors : 0;
  const int size = team_size(problem.batch, problem.vocab, std::min(blocks, kMaxTeamBlocks));
  if (size > 1) {
    if (launch(problem, {size, device.clusters, workspace}, stream) == cudaSuccess) return;
    cudaGetLastError();  // A process that is given part of a GPU may have no room for teams.
  }
  check(launch(problem, {1, false, nullptr}, stream));
}

}  // namespace sofa::cuda
