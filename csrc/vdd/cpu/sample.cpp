// vdd_sample on the CPU, a row to a thread: list the tokens that pass the cutoff, then answer each Query by histogram.
#include <algorithm>

#include "common/parallel.h"
#include "vdd/cpu/row.h"
#include "vdd/kernels.h"

namespace sofa::SOFA_ISA {
namespace {

using vdd::Amount;
using vdd::Query;
using vdd::Rank;

constexpr int kMaxBinBits = 11;

struct Entry {
  uint64_t key;
  Amount amount;
};

SOFA_INLINE int bit_length(uint64_t x) { return 64 - __builtin_clzll(x); }

// The key at which the running amount reaches `target`. Each round keeps the one bin that holds it.
uint64_t select(Entry* entries, int64_t count, uint64_t lowest, uint64_t highest, Amount target) {
  Amount bins[1 << kMaxBinBits];
  while (lowest < highest) {
    const int shift = std::max(0, bit_length(highest - lowest) - std::min(bit_length(count), kMaxBinBits));
    const uint64_t origin = lowest;
    memset(bins, 0, (((highest - origin) >> shift) + 1) * sizeof(Amount));
    for (int64_t i = 0; i < count; ++i) bins[(entries[i].key - origin) >> shift] += entries[i].amount;
    uint64_t bin = 0;
    for (; bins[bin] < target; ++bin) target -= bins[bin];
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Entry entry = entries[i];
      entries[kept] = entry;
      kept += (entry.key - origin) >> shift == bin;
    }
    count = kept;
    lowest = highest = entries[0].key;
    for (int64_t i = 1; i < count; ++i) {
      lowest = std::min(lowest, entries[i].key);
      highest = std::max(highest, entries[i].key);
    }
  }
  return lowest;
}

// One worker's list of a row's tokens, in token order. Its memory is touched only as far as the list grows.
class Pool {
 public:
  static size_t bytes(int64_t vocab) {
    return chunk_count(vocab) * (kChunkTokens * (sizeof(Entry) + 3 * sizeof(float)) + sizeof(int64_t));
  }

  Pool(char* memory, int64_t vocab, const vdd::Sampler& sampler) : sampler_(sampler), chunks_(chunk_count(vocab)) {
    const int64_t capacity = chunks_ * kChunkTokens;
    entries_ = reinterpret_cast<Entry*>(memory);
    scores_ = reinterpret_cast<float*>(entries_ + capacity);
    weights_ = scores_ + capacity;
    tokens_ = reinterpret_cast<uint32_t*>(weights_ + capacity);
    live_ = reinterpret_cast<int64_t*>(tokens_ + capacity);
  }

  // False for a bad row.
  bool collect(const Row& row) {
    int64_t* live_end = live_;
    const float peak = row.scan(0, chunks_, [](int64_t) {}, [&](int64_t chunk) { *live_end++ = chunk; });
    if (!vdd::is_finite(peak)) return false;

    // Under top-k the list is cut back whenever it doubles, and its k-th best score then screens what follows.
    const float cutoff = row.cutoff(peak);
    const int64_t top_k = std::min<int64_t>(sampler_.top_k, SOFA_VDD_MAX_VOCAB);
    int64_t cut_at = top_k > 0 ? 2 * top_k + kChunkTokens : INT64_MAX;
    float floor = -FLT_MAX;
    const bool many = live_end - live_ > chunks_ / 2;  // then a second look would save little
    for (const int64_t* chunk = live_; chunk < live_end; ++chunk) {
      if (many) row.prefetch_reference(*chunk + kPrefetchChunks);
      if (!many && !row.may_keep(*chunk, cutoff)) continue;
      append(row.scores(*chunk, cutoff), *chunk * kChunkTokens, floor);
      if (size_ >= cut_at) {
        const Query query = sampler_.query(Query::kTopK, vdd::kWorstRank);
        const Rank limit = query.limit_through(answer(query));
        narrow(limit);
        floor = vdd::score_of(limit);
        cut_at = 2 * size_ + kChunkTokens;
      }
    }
    return true;
  }

  int64_t size() const { return size_; }

  Rank best() const {
    const float* found = std::find(scores_, scores_ + size_, best_score());
    return rank(found - scores_);
  }

  uint64_t answer(const Query& query) {
    narrow(query.limit);
    if (query.by_mass() && !weighed_) weigh();
    if (query.stage == Query::kDraw) return draw(query);
    uint64_t lowest = UINT64_MAX, highest = 0;
    Amount total = 0;
    for (int64_t i = 0, size = size_; i < size; ++i) {
      const Entry entry{query.key(rank(i)), query.by_mass() ? vdd::mass_of(weights_[i]) : 1};
      entries_[i] = entry;
      lowest = std::min(lowest, entry.key);
      highest = std::max(highest, entry.key);
      total += entry.amount;
    }
    return select(entries_, size_, lowest, highest, query.target(total));
  }

 private:
  SOFA_INLINE Rank rank(int64_t i) const { return vdd::rank_of(scores_[i], tokens_[i]); }

  SOFA_INLINE void append(const Chunk& scores, uint32_t first_token, float floor) {
    uint64_t kept = scores.at_least(floor);
    if (!kept) return;
    float* const to = scores_ + size_;
    uint32_t* const tokens = tokens_ + size_;
    scores.store_to(to);
    int count = 0;
    if (kept == UINT64_MAX) {
      for (; count < kChunkTokens; ++count) tokens[count] = first_token + count;
    } else {
      for (; kept; kept &= kept - 1, ++count) {
        const int offset = __builtin_ctzll(kept);
        to[count] = to[offset];
        tokens[count] = first_token + offset;
      }
    }
    size_ += count;
  }

  // Drops the tokens ranked worse than `limit`.
  void narrow(Rank limit) {
    if (limit == vdd::kWorstRank) return;
    int64_t kept = 0;
    for (int64_t i = 0, size = size_; i < size; ++i) {
      const bool keep = rank(i) <= limit;
      scores_[kept] = scores_[i];
      tokens_[kept] = tokens_[i];
      if (weighed_) weights_[kept] = weights_[i];
      kept += keep;
    }
    size_ = kept;
  }

  // Pads the list to whole vectors, for which the capacity leaves room.
  float best_score() const {
    for (int64_t i = size_; i % kLanes; ++i) scores_[i] = -kInfinity;
    Floats best = splat(-kInfinity);
    for (int64_t i = 0; i < size_; i += kLanes) best = max(best, load(scores_ + i));
    return reduce_max(best);
  }

  void weigh() {
    const vdd::Tempering tempering(sampler_.temperature, best_score());
    for (int64_t i = 0, size = size_; i < size; i += kLanes) {
      store(weights_ + i, exp2(tempering.log2_weight(load(scores_ + i))));
    }
    weighed_ = true;
  }

  // The list is already in the draw's order.
  uint64_t draw(const Query& query) const {
    Amount total = 0;
    for (int64_t i = 0; i < size_; ++i) total += vdd::mass_of(weights_[i]);
    const Amount target = query.target(total);
    int64_t i = 0;
    for (Amount running = 0; (running += vdd::mass_of(weights_[i])) < target;) ++i;
    return tokens_[i];
  }

  const vdd::Sampler sampler_;
  const int64_t chunks_;
  Entry* entries_;
  float *scores_, *weights_;
  uint32_t* tokens_;
  int64_t* live_;
  int64_t size_ = 0;
  bool weighed_ = false;
};

}  // namespace

size_t vdd_sample_workspace(int64_t batch, int64_t vocab, int threads) {
  return worker_count(batch, threads) * Pool::bytes(vocab);
}

void vdd_sample(const vdd::Problem& problem, int threads, void* workspace) {
  parallel_for(problem.batch, threads, [&](int64_t row, int worker) {
    const vdd::Sampler sampler(problem.sampling, row);
    Pool pool(static_cast<char*>(workspace) + worker * Pool::bytes(problem.vocab), problem.vocab, sampler);
    problem.tokens[row] = pool.collect(Row(problem, row)) ? sampler.pick(pool) : vdd::kNoToken;
  });
}

}  // namespace sofa::SOFA_ISA
