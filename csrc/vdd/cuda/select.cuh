// Answers a Query by radix selection. Each round adds up the amounts by the key's next ten bits and keeps the bin in
// which the target falls. Once few tokens are left, which is usually at once, they are compared pair by pair.
#pragma once

#include "vdd/cuda/team.cuh"
#include "vdd/rules.h"

namespace sofa::cuda {

using vdd::Amount;
using vdd::Query;
using vdd::Rank;

// In no fixed order. A count above the capacity means only that the items did not fit.
template <class Item, unsigned kItems>
struct List {
  static constexpr unsigned kCapacity = kItems;
  unsigned count;
  Item items[kCapacity];

  __device__ __forceinline__ bool complete() const { return count <= kCapacity; }

  __device__ __forceinline__ bool push(const Item& item) {
    const unsigned slot = atomicAdd(&count, 1u);
    if (slot < kCapacity) items[slot] = item;
    return slot < kCapacity;
  }

  __device__ __forceinline__ void copy_to(List& page) const {
    if (threadIdx.x == 0) page.count = count;
    for (unsigned i = threadIdx.x; complete() && i < count; i += kThreads) page.items[i] = items[i];
  }

  // Becomes the union of of_mate(0) ... of_mate(mates - 1). Each mate's items go to their own share of the threads.
  template <class OfMate>
  __device__ __forceinline__ void merge(int mates, OfMate of_mate) {
    const int own_mate = threadIdx.x & (mates - 1);
    unsigned total = 0, offset = 0, own_count = 0;
#pragma unroll
    for (int mate = 0; mate < kMaxTeamSize; ++mate) {
      const unsigned mate_count = mate < mates ? of_mate(mate).count : 0;
      if (mate == own_mate) offset = total, own_count = mate_count;
      total += mate_count;
    }
    const unsigned step = divided(kThreads, mates);
    for (unsigned i = divided(threadIdx.x, mates); total <= kCapacity && i < own_count; i += step) {
      items[offset + i] = of_mate(own_mate).items[i];
    }
    if (threadIdx.x == 0) count = total;
    __syncthreads();
  }
};

struct Entry {
  uint64_t key;
  Amount amount;
};

constexpr int kBinBits = 10, kBins = 1 << kBinBits;
static_assert(kBins == 2 * kThreads, "each thread owns two bins");

// In 32-bit halves, because shared memory has no native 64-bit atomic add.
struct Histogram {
  unsigned low[kBins], high[kBins];

  __device__ __forceinline__ void add(int bin, Amount amount) {
    const unsigned low_part = static_cast<unsigned>(amount);
    const bool carry = atomicAdd(&low[bin], low_part) > ~low_part;
    if (const unsigned high_part = static_cast<unsigned>(amount >> 32) + carry) atomicAdd(&high[bin], high_part);
  }

  __device__ __forceinline__ Amount operator[](int bin) const { return Amount{high[bin]} << 32 | low[bin]; }
};

using FewList = List<Entry, 64>;
using KeptList = List<Rank, 4096>;

struct SamplePage {
  uint64_t least;
  KeptList kept;
  FewList few;
  Amount bins[kBins];
};

using SampleTeam = Team<SamplePage>;

__shared__ Histogram histogram;
__shared__ FewList few;
__shared__ Entry found;  // a bin, and what is left of the target there

// A target of 0 is not yet known, because it depends on the total.
__device__ __forceinline__ uint64_t select_among_few(const Query& query, Amount target) {
  constexpr unsigned kLanesAnItem = kThreads / FewList::kCapacity;
  const unsigned count = few.count, item = threadIdx.x / kLanesAnItem;
  uint64_t answer = UINT64_MAX;
  if (threadIdx.x / kWarpSize * (kWarpSize / kLanesAnItem) < count) {  // whole warps, for the shuffles
    const uint64_t key = few.items[item < count ? item : 0].key;
    Amount through = 0, total = 0;
#pragma unroll 1
    for (unsigned i = threadIdx.x % kLanesAnItem; i < count; i += kLanesAnItem) {
      const Entry other = few.items[i];
      total += other.amount;
      if (other.key <= key) through += other.amount;
    }
    for (unsigned distance = 1; distance < kLanesAnItem; distance *= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, distance);
      through += __shfl_xor_sync(kWholeWarp, through, distance);
    }
    if (through >= (target ? target : query.target(total))) answer = key;
  }
  return block_min(answer);
}

__device__ __forceinline__ Entry select_bin(const Query& query, Amount target, Amount even, Amount odd) {
  const Sums sums = block_sums(even + odd);
  if (!target) target = query.target(sums.total);
  if (sums.before < target && target <= sums.before + even + odd) {
    const Amount left = target - sums.before;
    found = left <= even ? Entry{2 * threadIdx.x, left} : Entry{2 * threadIdx.x + 1, left - even};
  }
  __syncthreads();
  return found;
}

// `for_each(visit)` calls visit(rank) for each of this thread's tokens, and `amount_of(rank)` gives a token's amount.
// Every thread of the team gets the answer.
template <class ForEach, class AmountOf>
__device__ __forceinline__ uint64_t select(SampleTeam& team, const Query& query, int key_bits, ForEach for_each,
                                           AmountOf amount_of) {
  const int own_bin = 2 * threadIdx.x;
  uint64_t prefix = 0;
  Amount target = 0;
#pragma unroll 1
  for (int open_bits = key_bits; open_bits > 0;) {
    const int digit_bits = min(open_bits, kBinBits), shift = open_bits - digit_bits;
    for (int bin = own_bin; bin < own_bin + 2; ++bin) histogram.low[bin] = histogram.high[bin] = 0;
    if (threadIdx.x == 0) few.count = 0;
    __syncthreads();

    // Tokens that follow each other into one bin, as ties do, share an atomic.
    int run_bin = 0;
    Amount run = 0;
    bool room = true;
    for_each([&](Rank rank) {
      const uint64_t key = query.key(rank);
      if (rank > query.limit || key >> open_bits != prefix) return;
      const Amount amount = amount_of(rank);
      if (!amount) return;
      if (room) room = few.push({key, amount});
      const int bin = static_cast<int>(key >> shift) & ((1 << digit_bits) - 1);
      if (run && bin != run_bin) histogram.add(run_bin, run), run = 0;
      run_bin = bin;
      run += amount;
    });
    if (run) histogram.add(run_bin, run);
    __syncthreads();

    Amount even = histogram[own_bin], odd = histogram[own_bin + 1];
    if (team.size > 1) {
      team.outbox().bins[own_bin] = even;
      team.outbox().bins[own_bin + 1] = odd;
      few.copy_to(team.outbox().few);
      team.meet();
      even = odd = 0;
#pragma unroll
      for (int mate = 0; mate < kMaxTeamSize; ++mate) {
        if (mate < team.size) even += team.inbox(mate).bins[own_bin], odd += team.inbox(mate).bins[own_bin + 1];
      }
      few.merge(team.size, [&](int mate) -> const FewList& { return team.inbox(mate).few; });
    }
    if (few.complete()) return select_among_few(query, target);

    const Entry bin = select_bin(query, target, even, odd);
    prefix = prefix << digit_bits | bin.key;
    target = bin.amount;
    open_bits = shift;
  }
  return prefix;
}

}  // namespace sofa::cuda
