// As much of CUDA as vdd/cuda uses, on the CPU. SOFA_EMULATED_GPU names the GPU to imitate:
//
//   clusters      sm_90 and later (the default)
//   cooperative   earlier ones
//   partitioned   one that refuses every launch with clusters
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "scheduler.h"

// The language

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local
#define threadIdx (emulated::thread_index())
#define blockIdx (emulated::block_index())

// UBSan checks these alignments, which a GPU enforces.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class Value>
Value __ldg(const Value* address) {
  return *address;
}

inline void __syncthreads() { emulated::sync_block(false); }
inline int __syncthreads_count(bool vote) { return emulated::sync_block(vote); }
inline void __threadfence() { emulated::fence(); }
inline void __nanosleep(unsigned) { usleep(200); }

inline uint64_t __shfl_xor_sync(unsigned, uint64_t value, unsigned distance) {
  return emulated::shuffle(value, threadIdx.x % 32 ^ distance);
}

inline uint64_t __shfl_up_sync(unsigned, uint64_t value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return emulated::shuffle(value, lane < distance ? lane : lane - distance);
}

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  emulated::before_atomic(address);
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline unsigned atomicOr(unsigned* address, unsigned value) {
  emulated::before_atomic(address);
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

// The runtime

#define CUDART_VERSION 0

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrClusterLaunch, cudaDevAttrCooperativeLaunch };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension, cudaLaunchAttributeCooperative };
using cudaStream_t = struct Stream*;

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    struct {
      unsigned x, y, z;
    } clusterDim;
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulated {

inline bool gpu_is(std::string_view name) {
  const char* const chosen = std::getenv("SOFA_EMULATED_GPU");
  return name == (chosen ? chosen : "clusters");
}

void scramble_shared_memory();

}  // namespace emulated

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaErrorInvalidConfiguration"; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  *value = name == cudaDevAttrMultiProcessorCount ? emulated::kMultiprocessors : 1;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  attributes->ptxVersion = emulated::gpu_is("cooperative") ? 75 : 90;
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  const auto entry = [](const void* closure) { (*static_cast<decltype(call)*>(closure))(); };
  emulated::Grid grid{config->gridDim.x, config->blockDim.x, 0, false, emulated::scramble_shared_memory, entry, &call};
  if (config->numAttrs && config->attrs->id == cudaLaunchAttributeCooperative) {
    grid.cooperative = config->attrs->val.cooperative;
  } else if (config->numAttrs) {
    grid.cluster_size = config->attrs->val.clusterDim.x;
    if (emulated::gpu_is("partitioned")) return cudaErrorInvalidConfiguration;
    if (emulated::gpu_is("cooperative") || grid.blocks % grid.cluster_size) std::abort();
  }
  emulated::run(grid);
  return cudaSuccess;
}
