// The two kernels. Each row has a team of blocks.
#pragma once

#include "vdd/cuda/select.cuh"
#include "vdd/cuda/slice.cuh"

namespace sofa::cuda {

// While one block waits, the other loads. sm_75 has shared memory for one, which may take all the registers.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kResidentBlocks = 1;
#else
[[maybe_unused]] constexpr int kResidentBlocks = 2;
#endif

struct LogitsPage {
  uint64_t least;
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    logits_kernel(const __grid_constant__ vdd::Problem problem, Teams teams) {
  Team<LogitsPage> team(teams);
  const int64_t row = divided(blockIdx.x, team.size);
  Slice slice(problem, row, team.size, team.member);
  const bool valid = slice.scan(team);

  float* const out = problem.scores + row * problem.scores_row_stride;
  const float dropped = valid ? -INFINITY : NAN;
  slice.for_each_pack([&](int first, bool live) {
    const Pack pack = valid && live ? slice.scores(first) : Pack{dropped, dropped, dropped, dropped};
    const float* const values = pack.values;
    const bool aligned = (reinterpret_cast<uintptr_t>(out) + first * sizeof(float)) % sizeof(float4) == 0;
    if (aligned && slice.holds(first) && slice.holds(first + kPackTokens - 1)) {
      *reinterpret_cast<float4*>(out + first) = {values[0], values[1], values[2], values[3]};
    } else {
#pragma unroll
      for (int i = 0; i < kPackTokens; ++i) {
        if (slice.holds(first + i)) out[first + i] = values[i];
      }
    }
  });
}

__shared__ KeptList kept;

// The tokens that pass the cutoff. Usually they fit in a list in the leader's shared memory, and its mates leave.
// Otherwise the team stays together, and works the scores out again in each round of a selection.
class Pool {
 public:
  __device__ Pool(const Slice& slice, SampleTeam& team, const vdd::Sampler& sampler, int vocab)
      : slice_(slice), team_(team), sampler_(sampler), vocab_(vocab) {}

  // False in a block that has nothing more to do.
  __device__ __forceinline__ bool collect() {
    const Rank own_best = list_block();
    if (team_.size > 1) kept.copy_to(team_.outbox().kept);
    best_ = team_.min(own_best);
    if (team_.size > 1) kept.merge(team_.size, [&](int mate) -> const KeptList& { return team_.inbox(mate).kept; });
    if (!kept.complete()) return true;
    if (team_.member > 0) return false;
    team_ = SampleTeam::alone();
    return true;
  }

  __device__ __forceinline__ int64_t size() const { return kept.complete() ? kept.count : vocab_; }
  __device__ __forceinline__ Rank best() const { return best_; }

  __device__ __forceinline__ uint64_t answer(const Query& query) {
    const vdd::Tempering tempering(sampler_.temperature, vdd::score_of(best_));
    const auto for_each = [&](auto visit) {
      if (!kept.complete()) return slice_.for_each_kept(visit);
#pragma unroll 1
      for (unsigned i = threadIdx.x; i < kept.count; i += kThreads) visit(kept.items[i]);
    };
    return select(team_, query, key_bits(query), for_each, [&](Rank rank) -> Amount {
      return query.by_mass() ? vdd::mass_of(exp2f(tempering.log2_weight(vdd::score_of(rank)))) : 1;
    });
  }

 private:
  __device__ __forceinline__ int key_bits(const Query& query) const {
    return 64 - __clzll(query.key(vdd::rank_of(-FLT_MAX, vocab_ - 1)));
  }

  // Lists the block's tokens, and returns this thread's best. If they are too many, top-k helps: no token below the
  // k-th best of the threads' bests can be among the row's k best.
  __device__ __forceinline__ Rank list_block() const {
    Rank limit = vdd::kWorstRank, own_best = vdd::kWorstRank;
#pragma unroll 1
    while (true) {
      if (threadIdx.x == 0) kept.count = 0;
      __syncthreads();
      bool room = true;
      slice_.for_each_kept([&](Rank rank) {
        own_best = smaller(own_best, rank);
        if (room && rank <= limit) room = kept.push(rank);
      });
      const int bests = __syncthreads_count(own_best != vdd::kWorstRank);
      const bool crowded = kept.count * team_.size > KeptList::kCapacity && limit == vdd::kWorstRank;
      if (!crowded || sampler_.greedy() || sampler_.top_k == 0 || sampler_.top_k > bests) return own_best;

      SampleTeam block = SampleTeam::alone();
      const Query query = sampler_.query(Query::kTopK, vdd::kWorstRank - 1);
      limit = query.limit_through(
          select(block, query, key_bits(query), [&](auto visit) { visit(own_best); }, [](Rank) { return Amount{1}; }));
    }
  }

  const Slice& slice_;
  SampleTeam& team_;
  const vdd::Sampler& sampler_;
  const int vocab_;
  Rank best_ = vdd::kWorstRank;
};

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    sample_kernel(const __grid_constant__ vdd::Problem problem, Teams teams) {
  SampleTeam team(teams);
  const int64_t row = divided(blockIdx.x, team.size);
  const vdd::Sampler sampler(problem.sampling, row);
  Slice slice(problem, row, team.size, team.member);
  int64_t token = vdd::kNoToken;
  if (slice.scan(team) && sampler.valid()) {
    Pool pool(slice, team, sampler, problem.vocab);
    if (!pool.collect()) return;
    token = sampler.pick(pool);
  }
  if (team.member == 0 && threadIdx.x == 0) problem.tokens[row] = token;
}

}  // namespace sofa::cuda
