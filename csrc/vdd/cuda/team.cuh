// The blocks that share a row. At a small batch one block would leave the chip idle, so up to eight take part, and
// pass pages to each other through the workspace.
#pragma once

#include <cooperative_groups.h>

#include <cstdint>

namespace sofa::cuda {

constexpr int kThreads = 512, kWarpSize = 32, kWarps = kThreads / kWarpSize;
constexpr int kMaxTeamSize = 8;  // the largest portable cluster
constexpr unsigned kWholeWarp = 0xffffffffu;

// Both reductions below use this, so a barrier must come between one and the next.
__shared__ uint64_t warp_values[kWarps];

__device__ __forceinline__ uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

__device__ __forceinline__ unsigned divided(unsigned value, int power_of_two) {
  return value >> (__ffs(power_of_two) - 1);
}

__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kWholeWarp, value);
#else
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = smaller(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
#endif
}

__device__ __forceinline__ uint64_t warp_min(uint64_t value) {
  const uint32_t own_high = value >> 32, high = warp_min(own_high);
  return uint64_t{high} << 32 | warp_min(own_high == high ? static_cast<uint32_t>(value) : UINT32_MAX);
}

__device__ __forceinline__ uint64_t block_min(uint64_t value) {
  value = warp_min(value);
  if (threadIdx.x % kWarpSize == 0) warp_values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_min(warp_values[threadIdx.x % kWarps]);
}

struct Sums {
  uint64_t before, total;  // over the earlier threads, and over all
};

__device__ __forceinline__ Sums block_sums(uint64_t value) {
  const int lane = threadIdx.x % kWarpSize, own_warp = threadIdx.x / kWarpSize;
  uint64_t through = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const uint64_t earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (lane >= distance) through += earlier;
  }
  if (lane == kWarpSize - 1) warp_values[own_warp] = through;
  __syncthreads();
  Sums sums{through - value, 0};
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < own_warp) sums.before += warp_values[warp];
    sums.total += warp_values[warp];
  }
  return sums;
}

// How the grid was launched. Teams are clusters where the GPU has them, and otherwise parts of a cooperative grid.
struct Teams {
  int size;  // a power of two
  bool clustered;
  void* workspace;  // a Mailbox for each block
};

// Two pages take turns: a block may write for the next meeting while its mates still read from the last.
template <class Page>
struct Mailbox {
  Page pages[2];
  unsigned arrivals;  // the leader's counts for the whole team
};

template <class Page>
class Team {
 public:
  __device__ explicit Team(const Teams& teams)
      : size(teams.size),
        member(blockIdx.x & (teams.size - 1)),
        clustered_(teams.clustered),
        mailboxes_(size > 1 ? static_cast<Mailbox<Page>*>(teams.workspace) + (blockIdx.x - member) : nullptr) {}

  // This block with no mates.
  __device__ static Team alone() { return Team(Teams{1, false, nullptr}); }

  __device__ Page& outbox() const { return mailboxes_[member].pages[meetings_ % 2]; }
  __device__ const Page& inbox(int from) const { return mailboxes_[from].pages[(meetings_ - 1) % 2]; }

  // A barrier for a team of two or more, after which every outbox can be read as an inbox. Every block of the grid
  // must hold its first meeting; later ones concern the team alone.
  __device__ __forceinline__ void meet() {
    const unsigned earlier_meetings = meetings_++;
#if __CUDA_ARCH__ >= 900
    if (clustered_) return cooperative_groups::this_cluster().sync();
#endif
    unsigned* const arrivals = &mailboxes_[0].arrivals;
    if (earlier_meetings == 0) {  // the grid's own barrier, which covers setting up ours
      if (member == 0 && threadIdx.x == 0) *arrivals = 0;
      return cooperative_groups::this_grid().sync();
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrivals, 1u);
      while (atomicOr(arrivals, 0u) < earlier_meetings * size) __nanosleep(20);
      __threadfence();
    }
    __syncthreads();
  }

  // The smallest of every thread's value. It holds a meeting, so the rest of the outbox is sent along.
  __device__ __forceinline__ uint64_t min(uint64_t value) {
    value = block_min(value);
    if (size == 1) return value;
    if (threadIdx.x == 0) outbox().least = value;
    meet();
    return warp_min(inbox(threadIdx.x & (size - 1)).least);
  }

  int size, member;

 private:
  bool clustered_;
  Mailbox<Page>* mailboxes_;
  unsigned meetings_ = 0;
};

}  // namespace sofa::cuda
