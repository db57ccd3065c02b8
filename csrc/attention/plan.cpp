#include "attention/plan.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <numeric>

#include "common/status.h"

namespace sofa {
namespace {

Range range_or_empty(int32_t begin, int32_t end) { return begin < end ? Range{begin, end} : kEmptyRange; }

std::vector<int32_t> ids_from_spans(const sofa_span* spans, int64_t count, const Sequence& sequence) {
  std::vector<int32_t> ids(sequence.key_count, -1);
  for (int64_t index = 0; index < count; ++index) {
    const sofa_span span = spans[index];
    const auto require = [&](bool valid, const char* rule) {
      SOFA_REQUIRE(valid, "spans[%" PRId64 "][%" PRId64 "] = (%d, %d, %d) %s (the sequence has %d keys)",
                   sequence.batch_index, index, span.start, span.end, span.image, rule, sequence.key_count);
    };
    if (span.start == span.end) continue;
    require(span.start < span.end, "ends before it starts");
    require(span.start >= 0 && span.end <= sequence.key_count, "leaves the sequence");
    require(span.image >= 0, "has a negative image");
    const auto first = ids.begin() + span.start, last = ids.begin() + span.end;
    require(std::all_of(first, last, [](int32_t id) { return id < 0; }), "overlaps another span");
    std::fill(first, last, span.image);
  }
  return ids;
}

void check_not_interleaved(const char* name, const int32_t* ids, const Sequence& sequence) {
  std::vector<int32_t> images;
  for (int32_t position = 0; position < sequence.key_count; ++position) {
    if (ids[position] >= 0 && (images.empty() || images.back() != ids[position])) images.push_back(ids[position]);
  }
  std::sort(images.begin(), images.end());
  const auto repeated = std::adjacent_find(images.begin(), images.end());
  SOFA_REQUIRE(repeated == images.end(), "%s[%" PRId64 "] interleaves image %d with another", name,
               sequence.batch_index, *repeated);
}

// Adds a pass in which no query sees anything yet, and returns its ranges.
Range* add_pass(Plan& plan, const std::vector<int32_t>& keys, float weight) {
  Sequence& sequence = plan.sequence;
  std::vector<Range>& ranges = plan.ranges[sequence.pass_count];
  ranges.assign(sequence.query_count, kEmptyRange);
  sequence.passes[sequence.pass_count++] = {keys.data(), static_cast<int32_t>(keys.size()), ranges.data(),
                                            std::log2(weight)};
  return ranges.data();
}

void plan_causal_pass(Plan& plan, const uint8_t* mask, int64_t window, bool unmasked) {
  const int32_t key_count = plan.sequence.key_count, first_query = key_count - plan.sequence.query_count;
  const int32_t reach = window && window < key_count ? window : key_count;
  const int32_t first_key = std::clamp(first_query - reach + 1, 0, key_count);

  std::vector<int32_t>& keys = plan.keys;
  keys.resize(key_count - first_key);
  std::iota(keys.begin(), keys.end(), first_key);
  if (mask) keys.erase(std::remove_if(keys.begin(), keys.end(), [&](int32_t key) { return !mask[key]; }), keys.end());

  Range* visible = add_pass(plan, keys, 1.0f);
  if (unmasked) {
    std::fill_n(visible, plan.sequence.query_count, range_or_empty(0, keys.size()));
    return;
  }
  auto begin = keys.begin(), end = std::lower_bound(keys.begin(), keys.end(), first_query);
  for (int32_t position = std::max(first_query, 0); position < key_count; ++position) {
    while (end != keys.end() && *end <= position) ++end;
    while (begin != end && position - *begin >= reach) ++begin;
    visible[position - first_query] = range_or_empty(begin - keys.begin(), end - keys.begin());
  }
}

void plan_image_passes(Plan& plan, const int32_t* ids, const uint8_t* mask, float sigma, sofa_within within) {
  const int32_t key_count = plan.sequence.key_count, first_query = key_count - plan.sequence.query_count;
  const int32_t first_position = std::max(first_query, 0);
  const auto listed = [&](int32_t position) { return ids[position] >= 0 && (!mask || mask[position]); };

  std::vector<int32_t>& keys = plan.image_keys;
  for (int32_t position = first_position; position < key_count; ++position) {
    if (listed(position)) keys.push_back(position);
  }
  if (keys.empty()) return;

  Range* own = within == SOFA_WITHIN_FULL ? add_pass(plan, keys, 1.0f) : nullptr;
  Range* later = sigma > 0 ? add_pass(plan, keys, sigma) : nullptr;
  const int32_t list_end = keys.size();
  int32_t after_self = list_end, image_end = list_end, image = -1;
  for (int32_t position = key_count - 1; position >= first_position; --position) {
    if (ids[position] < 0) continue;
    if (ids[position] != image) image_end = after_self;
    image = ids[position];
    const int32_t query = position - first_query;
    if (own) own[query] = range_or_empty(after_self, image_end);
    if (later) later[query] = range_or_empty(within == SOFA_WITHIN_SOFT ? after_self : image_end, list_end);
    after_self -= listed(position);
  }
}

}  // namespace

void make_plan(const sofa_attention_args& args, int64_t b, Plan& plan) {
  Sequence& sequence = plan.sequence;
  const bool packed = args.query_starts;
  sequence = {};
  sequence.batch_index = b;
  sequence.query_start = packed ? args.query_starts[b] : 0;
  sequence.key_start = packed ? args.key_starts[b] : 0;
  sequence.query_count = packed ? args.query_starts[b + 1] - sequence.query_start : args.query_length;
  sequence.key_count = packed ? args.key_starts[b + 1] - sequence.key_start : args.key_length;

  const uint8_t* mask = args.key_mask ? args.key_mask + b * args.key_mask_stride : nullptr;
  plan_causal_pass(plan, mask, args.window, args.unmasked);

  std::vector<int32_t> painted;
  if (args.span_count) painted = ids_from_spans(args.spans + b * args.spans_stride, args.span_count, sequence);
  if (!args.image_ids && painted.empty()) return;
  const int32_t* ids = args.image_ids ? args.image_ids + b * args.image_ids_stride : painted.data();
  check_not_interleaved(args.image_ids ? "image_ids" : "spans", ids, sequence);
  plan_image_passes(plan, ids, mask, args.sigmas ? args.sigmas[b * args.sigmas_stride] : args.sigma, args.within);
}

}  // namespace sofa
