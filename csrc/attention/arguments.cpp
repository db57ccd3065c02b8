#include "attention/arguments.h"

#include <cfloat>
#include <cinttypes>
#include <cmath>
#include <initializer_list>

#include "common/arguments.h"
#include "common/status.h"

namespace sofa {
namespace {

constexpr double kMaxOffset = 0x1p56;  // past any address space, and far from overflow

void check_range(const char* name, int64_t value, int64_t lowest, int64_t highest) {
  SOFA_REQUIRE(lowest <= value && value <= highest, "%s must be in [%" PRId64 ", %" PRId64 "], got %" PRId64, name,
               lowest, highest, value);
}

struct Axis {
  int64_t size, stride;
};

void check_array(const char* name, const void* data, size_t alignment, std::initializer_list<Axis> axes) {
  bool empty = false;
  for (const Axis& axis : axes) {
    SOFA_REQUIRE(axis.size * std::fabs(axis.stride) <= kMaxOffset, "%s has a stride of %" PRId64 ", beyond any memory",
                 name, axis.stride);
    empty |= axis.size == 0;
  }
  SOFA_REQUIRE(data || empty, "%s must not be NULL", name);
  check_aligned(name, data, alignment);
}

void check_sizes(const sofa_attention_args& args) {
  const int64_t most_tokens = args.query_starts ? INT32_MAX : SOFA_ATTENTION_MAX_LENGTH;
  check_range("batch", args.batch, 0, SOFA_ATTENTION_MAX_BATCH);
  check_range("heads", args.heads, 0, SOFA_ATTENTION_MAX_HEADS);
  check_range("kv_heads", args.kv_heads, 1, SOFA_ATTENTION_MAX_HEADS);
  check_range("query_length", args.query_length, 0, most_tokens);
  check_range("key_length", args.key_length, 0, most_tokens);
  check_range("head_dim", args.head_dim, 1, SOFA_ATTENTION_MAX_HEAD_DIM);
  check_range("span_count", args.span_count, 0, SOFA_ATTENTION_MAX_LENGTH);
  SOFA_REQUIRE(args.heads % args.kv_heads == 0, "heads (%" PRId64 ") must be a multiple of kv_heads (%" PRId64 ")",
               args.heads, args.kv_heads);
  const double outputs = 1.0 * (args.query_starts ? 1 : args.batch) * args.heads * args.query_length * args.head_dim;
  SOFA_REQUIRE(outputs <= kMaxOffset, "out would have %g elements, beyond any memory", outputs);
}

void check_arrays(const sofa_attention_args& args) {
  const size_t element = args.dtype == SOFA_FLOAT32 ? 4 : 2;
  const auto tensor = [&](const char* name, const void* data, size_t alignment, sofa_strides strides, int64_t heads,
                          int64_t tokens) {
    check_array(name, data, alignment, {{args.batch, strides.batch}, {heads, strides.head}, {tokens, strides.token}});
  };
  tensor("q", args.q, element, args.q_strides, args.heads, args.query_length);
  tensor("k", args.k, element, args.k_strides, args.kv_heads, args.key_length);
  tensor("v", args.v, element, args.v_strides, args.kv_heads, args.key_length);
  tensor("out", args.out, element, args.out_strides, args.heads, args.query_length);
  if (args.lse) tensor("lse", args.lse, 4, args.lse_strides, args.heads, args.query_length);

  SOFA_REQUIRE(!args.span_count || !args.image_ids, "give spans or image_ids, not both");
  check_array("spans", args.spans, 4, {{args.batch, args.spans_stride}, {args.span_count, 1}});
  if (args.image_ids) check_array("image_ids", args.image_ids, 4, {{args.batch, args.image_ids_stride}});
  if (args.key_mask) check_array("key_mask", args.key_mask, 1, {{args.batch, args.key_mask_stride}});
  if (args.sigmas) check_array("sigmas", args.sigmas, 4, {{args.batch, args.sigmas_stride}});
}

void check_starts(const char* name, const int32_t* starts, int64_t batch, int64_t tokens) {
  check_array(name, starts, 4, {{batch + 1, 1}});
  for (int64_t b = 0; b <= batch; ++b) {
    const int64_t previous = b ? starts[b - 1] : 0;
    SOFA_REQUIRE(previous <= starts[b] && starts[b] <= tokens,
                 "%s[%" PRId64 "] must be in [%" PRId64 ", %" PRId64 "], got %d", name, b, previous, tokens, starts[b]);
    if (b) check_range("the length of a packed sequence", starts[b] - previous, 0, SOFA_ATTENTION_MAX_LENGTH);
  }
}

void check_options(const sofa_attention_args& args) {
  check_range("within", args.within, SOFA_WITHIN_CAUSAL, SOFA_WITHIN_FULL);
  check_range("window", args.window, 0, INT64_MAX);
  SOFA_REQUIRE(std::fabs(args.scale) <= FLT_MAX / 2, "scale must be within +-%g, got %g", FLT_MAX / 2, args.scale);
  SOFA_REQUIRE(args.softcap >= 0 && args.softcap <= FLT_MAX, "softcap must be in [0, %g], got %g", FLT_MAX,
               args.softcap);
  SOFA_REQUIRE(!args.unmasked || !(args.span_count || args.image_ids || args.window),
               "unmasked goes with no spans, image_ids or window");
  for (int64_t b = 0; b < (args.sigmas ? args.batch : 1); ++b) {
    const float sigma = args.sigmas ? args.sigmas[b * args.sigmas_stride] : args.sigma;
    SOFA_REQUIRE(sigma >= 0 && sigma <= 1, "sigma must be in [0, 1], got %g", sigma);
  }
}

}  // namespace

void check_dtype_and_threads(sofa_dtype dtype, int32_t threads) {
  check_range("dtype", dtype, SOFA_FLOAT32, SOFA_BFLOAT16);
  check_range("threads", threads, 0, kMaxThreads);
}

void check_attention_arguments(const sofa_attention_args& args) {
  check_dtype_and_threads(args.dtype, args.threads);
  check_sizes(args);
  check_arrays(args);
  if (args.query_starts || args.key_starts) {
    check_starts("query_starts", args.query_starts, args.batch, args.query_length);
    check_starts("key_starts", args.key_starts, args.batch, args.key_length);
  }
  check_options(args);
}

}  // namespace sofa
