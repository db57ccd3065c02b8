// One thread's share of a row: every (team size x kThreads)-th pack of four tokens.
//
// Packs are laid over the row so that the logits' loads are aligned whatever its address; the first and last may be
// partial. Finding the peak also notes which of the thread's packs can pass the cutoff, so that later passes skip the
// rest, and read the references at few places.
#pragma once

#include <cuda_fp16.h>

#include "vdd/cuda/team.cuh"
#include "vdd/rules.h"

namespace sofa::cuda {

constexpr int kPackTokens = 4;
constexpr int kGroups = 16;  // a thread's packs fall into these in turn; also its loads in flight

struct Pack {
  float values[kPackTokens];
};

// The elements of a pack as they lie in memory. 16-bit types use x and y.
__device__ __forceinline__ uint4 load_aligned(const char* address, sofa_dtype dtype) {
  if (dtype == SOFA_FLOAT32) return __ldg(reinterpret_cast<const uint4*>(address));
  const uint2 bits = __ldg(reinterpret_cast<const uint2*>(address));
  return {bits.x, bits.y, 0, 0};
}

__device__ __forceinline__ float from_half(uint32_t bits) { return __half2float(__ushort_as_half(bits & 0xffffu)); }

__device__ __forceinline__ Pack widen(uint4 bits, sofa_dtype dtype) {
  if (dtype == SOFA_FLOAT16) {
    return {from_half(bits.x), from_half(bits.x >> 16), from_half(bits.y), from_half(bits.y >> 16)};
  }
  if (dtype == SOFA_BFLOAT16) bits = {bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u};
  return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)};
}

// The row's tokens from `first` on. Places outside the row repeat its nearest token.
__device__ __forceinline__ uint4 load_pack(const char* row, sofa_dtype dtype, int first, int vocab) {
  const int bytes = vdd::element_bytes(dtype);
  const bool aligned = ((reinterpret_cast<uintptr_t>(row) + first * bytes) & (kPackTokens * bytes - 1)) == 0;
  if (aligned && first >= 0 && first + kPackTokens <= vocab) return load_aligned(row + first * bytes, dtype);
  uint32_t bits[kPackTokens];
#pragma unroll
  for (int i = 0; i < kPackTokens; ++i) {
    const int token = min(max(first + i, 0), vocab - 1);
    bits[i] = dtype == SOFA_FLOAT32 ? __ldg(reinterpret_cast<const uint32_t*>(row) + token)
                                    : __ldg(reinterpret_cast<const uint16_t*>(row) + token);
  }
  if (dtype == SOFA_FLOAT32) return {bits[0], bits[1], bits[2], bits[3]};
  return {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16, 0, 0};
}

class Slice {
 public:
  __device__ Slice(const vdd::Problem& problem, int64_t row, int team_size, int member)
      : problem_(problem),
        contrast_(problem, row),
        logits_(vdd::row_of(problem.logits, row)),
        first_(vdd::row_of(problem.references[0], row)),
        second_(vdd::row_of(problem.references[1], row)),
        vocab_(problem.vocab),
        stride_(team_size * kThreads * kPackTokens) {
    const int elements_past_zero =
        reinterpret_cast<uintptr_t>(logits_) >> (problem.logits.dtype == SOFA_FLOAT32 ? 2 : 1);
    lead_ = elements_past_zero & (kPackTokens - 1);
    begin_ = (member * kThreads + static_cast<int>(threadIdx.x)) * kPackTokens - lead_;
  }

  // Finds the cutoff, together with the whole team. False for a bad row.
  template <class Page>
  __device__ __forceinline__ bool scan(Team<Page>& team) {
    float peaks[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) peaks[group] = -INFINITY;
    float peak = -INFINITY;
    switch (problem_.logits.dtype) {
      case SOFA_FLOAT16: scan_whole_packs<SOFA_FLOAT16>(peaks, peak); break;
      case SOFA_BFLOAT16: scan_whole_packs<SOFA_BFLOAT16>(peaks, peak); break;
      default: scan_whole_packs<SOFA_FLOAT32>(peaks, peak);
    }
    scan_partial_packs(peak);

    peak = vdd::score_of(team.min(vdd::rank_of(peak, 0)));
    cutoff_ = contrast_.cutoff(peak);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) live_groups_ |= (peaks[group] >= cutoff_ ? 1u : 0u) << group;
    return contrast_.valid && vdd::is_finite(peak);
  }

  // Calls visit(first token, whether any token in the pack may be kept) for each of the thread's packs.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(Visit visit) const {
#pragma unroll 1
    for (int first = begin_, step = 0; first < vocab_; first += stride_, ++step) {
      visit(first, (live_groups_ >> (step & (kGroups - 1)) & 1) != 0);
    }
  }

  __device__ __forceinline__ Pack scores(int first) const {
    // All loads come before any use, so that they overlap.
    const sofa_vdd_matrix* const references = problem_.references;
    const uint4 logit_bits = load_pack(logits_, problem_.logits.dtype, first, vocab_);
    const uint4 first_bits = load_pack(first_, references[0].dtype, first, vocab_);
    const uint4 second_bits = second_ ? load_pack(second_, references[1].dtype, first, vocab_) : uint4{};
    const Pack logits = widen(logit_bits, problem_.logits.dtype);
    Pack pack = widen(first_bits, references[0].dtype);
    if (second_) {
      const Pack second = widen(second_bits, references[1].dtype);
#pragma unroll
      for (int i = 0; i < kPackTokens; ++i) pack.values[i] = vdd::mean_reference(pack.values[i], second.values[i]);
    }
#pragma unroll
    for (int i = 0; i < kPackTokens; ++i) pack.values[i] = contrast_.score(logits.values[i], pack.values[i], cutoff_);
    return pack;
  }

  // Calls visit(rank) for each of the thread's tokens that pass the cutoff.
  template <class Visit>
  __device__ __forceinline__ void for_each_kept(Visit visit) const {
    if (!live_groups_) return;
    for_each_pack([&](int first, bool live) {
      if (!live) return;
      const Pack pack = scores(first);
#pragma unroll
      for (int i = 0; i < kPackTokens; ++i) {
        if (pack.values[i] > -INFINITY && holds(first + i)) visit(vdd::rank_of(pack.values[i], first + i));
      }
    });
  }

  __device__ __forceinline__ bool holds(int token) const { return 0 <= token && token < vocab_; }

 private:
  // +inf if any is NaN.
  __device__ __forceinline__ static float peak_of(const Pack& pack) {
    const float* const x = pack.values;
    const bool nan = (x[0] != x[0]) | (x[1] != x[1]) | (x[2] != x[2]) | (x[3] != x[3]);
    return nan ? INFINITY : fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]));
  }

  // The hot loop. A pack that is not whole is replaced by the nearest that is, which keeps the loop free of branches
  // and cannot change the row's peak.
  template <sofa_dtype kDtype>
  __device__ __forceinline__ void scan_whole_packs(float (&peaks)[kGroups], float& peak) const {
    const int lowest = lead_ ? kPackTokens - lead_ : 0, highest = last_pack_start(vocab_ + 1) - kPackTokens;
    if (highest < lowest) return;
#pragma unroll 1
    for (int start = begin_; start < vocab_; start += kGroups * stride_) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int first = min(max(start + group * stride_, lowest), highest);
        const uint4 bits = load_aligned(logits_ + first * vdd::element_bytes(kDtype), kDtype);
        peaks[group] = fmaxf(peaks[group], peak_of(widen(bits, kDtype)));
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) peak = fmaxf(peak, peaks[group]);
  }

  __device__ __forceinline__ void scan_partial_packs(float& peak) {
#pragma unroll 1
    for (int end = 0; end < 2; ++end) {
      const int first = end ? last_pack_start(vocab_) : -lead_;
      if ((holds(first) && holds(first + kPackTokens - 1)) || ((first - begin_) & (stride_ - 1))) continue;
      const sofa_dtype dtype = problem_.logits.dtype;
      peak = fmaxf(peak, peak_of(widen(load_pack(logits_, dtype, first, vocab_), dtype)));
      live_groups_ |= 1u << (first - begin_) / stride_ % kGroups;
    }
  }

  // Where the pack that holds token `tokens - 1` starts.
  __device__ __forceinline__ int last_pack_start(int tokens) const {
    return ((tokens - 1 + lead_) & -kPackTokens) - lead_;
  }

  const vdd::Problem& problem_;
  const vdd::Contrast contrast_;
  const char *const logits_, *const first_, *const second_;
  const int vocab_, stride_;
  int lead_;   // places in the first pack before token 0
  int begin_;  // the first token of this thread's first pack
  float cutoff_ = 0;
  unsigned live_groups_ = 0;
};

}  // namespace sofa::cuda
