// What VDD computes, written once for the CPU and CUDA kernels.
//
// Sampling needs no sort. Each token has a rank, which orders tokens by score and then by index, and a mass, which is
// its probability as a whole number. Top-k, top-p and the draw are then one question, a Query, asked three times. Sums
// of whole numbers are exact, so the answer does not depend on how threads share the work.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "sofa_kernels/vdd.h"

#ifdef __CUDACC__
#define SOFA_RULE __host__ __device__ __forceinline__
#else
#define SOFA_RULE inline
#endif

namespace sofa::vdd {

// One checked call. `scores` is set for vdd_logits; `sampling` and `tokens` for vdd_sample.
struct Problem : sofa_vdd_contrast {
  float log_beta;  // of beta.value
  float* scores;
  int64_t scores_row_stride;
  sofa_vdd_sampling sampling;
  int64_t* tokens;
};

constexpr int64_t kNoToken = -1;

SOFA_RULE int element_bytes(sofa_dtype dtype) { return dtype == SOFA_FLOAT32 ? 4 : 2; }

SOFA_RULE const char* row_of(const sofa_vdd_matrix& matrix, int64_t row) {
  return matrix.data ? static_cast<const char*>(matrix.data) + row * matrix.row_stride * element_bytes(matrix.dtype)
                     : nullptr;
}

// Parameters

SOFA_RULE bool is_finite(float x) { return -FLT_MAX <= x && x <= FLT_MAX; }
SOFA_RULE bool is_magnitude(float x) { return 0 <= x && x <= FLT_MAX; }
SOFA_RULE bool is_fraction(float x) { return 0 <= x && x <= 1; }
SOFA_RULE bool is_uniform(float x) { return 0 <= x && x < 1; }
SOFA_RULE bool is_count(int64_t x) { return 0 <= x; }

template <class Parameter>
SOFA_RULE auto value_at(const Parameter& parameter, int64_t row) {
  return parameter.per_row ? parameter.per_row[row] : parameter.value;
}

// Through double, because float logarithms differ in their last bit from one maths library to the next.
SOFA_RULE float log_of(float beta) { return static_cast<float>(log(static_cast<double>(beta))); }

// The cutoff and the contrast

struct Contrast {
  float alpha, log_beta;
  bool valid;

  SOFA_RULE Contrast(const Problem& problem, int64_t row) : alpha(value_at(problem.alpha, row)) {
    const float beta = value_at(problem.beta, row);
    log_beta = problem.beta.per_row ? log_of(beta) : problem.log_beta;
    valid = is_magnitude(alpha) && is_fraction(beta);
  }

  // Never -inf, so a logit of -inf is never kept.
  SOFA_RULE float cutoff(float peak) const { return peak + log_beta > -FLT_MAX ? peak + log_beta : -FLT_MAX; }

  // For a float or a vector of them. This form of (1 + alpha) l - alpha r does not overflow where l and r agree.
  template <class Value>
  SOFA_RULE Value score(Value logit, Value reference, float cutoff) const {
    const Value contrasted = logit + alpha * (logit - reference);
    const Value kept = contrasted - contrasted == 0.0f ? contrasted : logit;
    return logit >= cutoff ? kept : Value{} - INFINITY;
  }
};

template <class Value>
SOFA_RULE Value mean_reference(Value first, Value second) {
  return (first + second) * 0.5f;
}

// Ranks: smaller is better.
//
//    55               24 23       0
//   [ score, descending |  token  ]

using Rank = uint64_t;
constexpr int kTokenBits = 24, kRankBits = 56;
constexpr Rank kTokenMask = (Rank{1} << kTokenBits) - 1, kWorstRank = (Rank{1} << kRankBits) - 1;
static_assert(SOFA_VDD_MAX_VOCAB <= kTokenMask + 1, "a rank must hold any token");

// Between a float's bits and an integer that falls as the float rises. It is its own inverse.
SOFA_RULE uint32_t flip_order(uint32_t bits) { return bits >> 31 ? bits : bits ^ 0x7fffffffu; }

SOFA_RULE Rank rank_of(float score, uint32_t token) {
  score += 0.0f;  // -0 becomes 0, with which it ties
  uint32_t bits;
  memcpy(&bits, &score, sizeof bits);
  return Rank{flip_order(bits)} << kTokenBits | token;
}

SOFA_RULE float score_of(Rank rank) {
  const uint32_t bits = flip_order(static_cast<uint32_t>(rank >> kTokenBits));
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

// Masses: the best token's is 2^39, so a row's total fits in 64 bits.

using Amount = uint64_t;

// The base-2 logarithm of a token's weight, for a float or a vector of scores. Scores are quartered, so that no gap
// overflows and the largest temperature's scale is still a normal number.
class Tempering {
 public:
  SOFA_RULE Tempering(float temperature, float best_score)
      : scale_(fminf(4 * 1.44269504089f / temperature, FLT_MAX)), best_quarter_(best_score * 0.25f) {}

  template <class Value>
  SOFA_RULE Value log2_weight(Value score) const {
    return (score * 0.25f - best_quarter_) * scale_;
  }

 private:
  float scale_, best_quarter_;
};

SOFA_RULE Amount mass_of(float weight) { return static_cast<int64_t>(weight * 0x1p39f); }

// "Among the tokens ranked `limit` or better, in order of key, at which key does the running amount reach the target?"
struct Query {
  enum Stage { kTopK, kTopP, kDraw } stage;
  Rank limit;
  int64_t top_k;   // for kTopK, whose amounts are 1 a token
  float fraction;  // for the others, whose amounts are masses

  static constexpr int kFractionBits = 24;

  SOFA_RULE bool by_mass() const { return stage != kTopK; }

  // Top-k leaves the token out of the key, so that ties stay together. The draw goes in token order.
  SOFA_RULE uint64_t key(Rank rank) const {
    return stage == kTopK ? rank >> kTokenBits : stage == kTopP ? rank : rank & kTokenMask;
  }

  // In [1, total], so the answer is always a token with some amount.
  SOFA_RULE Amount target(Amount total) const {
    if (!by_mass()) return static_cast<Amount>(top_k) < total ? top_k : total;
    const Amount parts = fraction > 0 ? static_cast<uint32_t>(fraction * (1 << kFractionBits)) : 0;
    const Amount low = total & ((1 << kFractionBits) - 1);
    return (total >> kFractionBits) * parts + (low * parts >> kFractionBits) + 1;
  }

  // The limit that keeps every token up to the answer.
  SOFA_RULE Rank limit_through(uint64_t answer) const {
    return stage == kTopK ? answer << kTokenBits | kTokenMask : answer;
  }
};

struct Sampler {
  float temperature, top_p, uniform;
  int64_t top_k;  // 1 for a greedy row, since only its best token matters

  SOFA_RULE Sampler(const sofa_vdd_sampling& sampling, int64_t row)
      : temperature(value_at(sampling.temperature, row)),
        top_p(value_at(sampling.top_p, row)),
        uniform(sampling.uniform[row]),
        top_k(value_at(sampling.top_k, row)) {
    if (greedy() && is_count(top_k)) top_k = 1;
  }

  SOFA_RULE bool valid() const {
    return is_magnitude(temperature) && is_count(top_k) && is_fraction(top_p) && is_uniform(uniform);
  }

  SOFA_RULE bool greedy() const { return temperature == 0; }

  // Top-p's fraction is one float32 step short, since 0.3f is above 0.3 and would keep a fourth of ten equal tokens.
  SOFA_RULE Query query(Query::Stage stage, Rank limit) const {
    return {stage, limit, top_k, stage == Query::kTopP ? top_p - 0x1p-24f : uniform};
  }

  // `pool` holds the tokens that passed the cutoff: at most `size()` of them, led by `best()`.
  template <class Pool>
  SOFA_RULE int64_t pick(Pool& pool) const {
    if (greedy() || pool.size() == 1) return pool.best() & kTokenMask;
    Rank limit = kWorstRank;
    for (int stage = 0 < top_k && top_k < pool.size() ? Query::kTopK : Query::kTopP;; ++stage) {
      if (stage == Query::kTopP && top_p == 1) continue;
      const Query asked = query(static_cast<Query::Stage>(stage), limit);
      const uint64_t answer = pool.answer(asked);
      if (stage == Query::kDraw) return answer;
      limit = asked.limit_through(answer);
    }
  }
};

}  // namespace sofa::vdd
