/* SoFA attention on the CPU: out = softmax(scale * Q K^T + log M) V.
 *
 * For the query at position i and the key at position j, M is
 *   0       if the key is padding, or i - j >= window
 *   1       if j <= i
 *   sigma   if j > i and they are tokens of two different images
 *   within  if j > i and they are tokens of one image
 *   0       otherwise.
 * The queries are the last positions of the keys. A query that sees no key gives zeros, and an lse of -infinity. */
#ifndef SOFA_KERNELS_ATTENTION_H
#define SOFA_KERNELS_ATTENTION_H

#include "sofa_kernels/base.h"

#define SOFA_ATTENTION_MAX_LENGTH (1 << 30)
#define SOFA_ATTENTION_MAX_BATCH (1 << 24)
#define SOFA_ATTENTION_MAX_HEADS (1 << 24)
#define SOFA_ATTENTION_MAX_HEAD_DIM 512

typedef int32_t sofa_within;
enum { SOFA_WITHIN_CAUSAL = 0, SOFA_WITHIN_SOFT = 1, SOFA_WITHIN_FULL = 2 }; /* M is 0, sigma, 1 */

/* Distances in elements, of any sign. The head_dim elements of one token are adjacent. */
typedef struct {
  int64_t batch, head, token;
} sofa_strides;

/* Keys [start, end) belong to `image`, which is not negative. An entry with start == end is ignored. */
typedef struct {
  int32_t start, end, image;
} sofa_span;

/* Start from all zeros: that leaves out every option. A per-sequence table with stride 0 serves the whole batch. */
typedef struct {
  const void *q; /* [batch, heads, query_length, head_dim] */
  const void *k; /* [batch, kv_heads, key_length, head_dim] */
  const void *v; /* as k */
  void *out;     /* as q; must not overlap itself or an input */
  float *lse;    /* optional [batch, heads, query_length]: the log of each softmax denominator */
  sofa_strides q_strides, k_strides, v_strides, out_strides, lse_strides;

  int64_t batch, heads, kv_heads, query_length, key_length, head_dim;

  /* Optional packed batch: sequence b is tokens [starts[b], starts[b + 1]) of its tensors, whose batch strides are
   * then usually 0. Both hold batch + 1 entries, and the lengths above are then the tensors' token counts. */
  const int32_t *query_starts, *key_starts;

  /* The images, in each sequence's own key positions: as spans, or as one id per key (negative for text), or neither.
   * Spans may come in any order. Neither form may interleave two images, and spans may not overlap. */
  const sofa_span *spans; /* [batch, span_count] */
  int64_t span_count, spans_stride;
  const int32_t *image_ids; /* [batch, keys] */
  int64_t image_ids_stride;

  const uint8_t *key_mask; /* optional [batch, keys]: 0 for padding, whose K and V are never read */
  int64_t key_mask_stride;

  const float *sigmas; /* optional [batch], in place of sigma */
  int64_t sigmas_stride;

  int64_t window; /* 0 for none */
  double scale;   /* always used: usually 1 / sqrt(head_dim) */
  double softcap; /* 0 for none; else scaled scores become softcap * tanh(score / softcap) */
  float sigma;    /* in [0, 1] */
  sofa_within within;
  int32_t unmasked; /* not 0: every query sees every key but padding. Goes with no images and no window. */
  sofa_dtype dtype; /* of q, k, v and out */
  int32_t threads;  /* 0 for OpenMP's default, or every core. The result's bits do not depend on it. */
} sofa_attention_args;

/* Checks every argument and table before it writes anything. */
SOFA_API sofa_status sofa_attention_cpu(const sofa_attention_args *args);

/* Measures, in about 0.1 s, the GFLOP/s of the multiply-add instruction that attention uses for `dtype`. */
SOFA_API sofa_status sofa_attention_cpu_limit(sofa_dtype dtype, int32_t threads, double *gflops);

#endif
