/* VDD decoding on a CPU or an NVIDIA GPU. With logits l, and r the mean of the references, all as float32:
 *
 *   1. A token is kept if l >= max(l) + log(beta).
 *   2. A kept token scores (1 + alpha) l - alpha r, or l where that is not finite. Any other scores -inf.
 *   3. The sampler applies temperature, top-k and top-p to the scores, and draws.
 *
 * A row of l with a NaN, a +inf or no finite value scores NaN and draws token -1. So does a row with an invalid
 * per-row value in GPU memory; in host memory that is SOFA_INVALID_ARGUMENT. Other rows are never affected.
 *
 * Every array lives on the launch's device and is aligned to its element. Outputs must not overlap inputs. */
#ifndef SOFA_KERNELS_VDD_H
#define SOFA_KERNELS_VDD_H

#include "base.h"

#define SOFA_VDD_MAX_BATCH 16777216
#define SOFA_VDD_MAX_VOCAB 16777216

/* [batch, vocab], with a row's tokens side by side. */
typedef struct {
  const void *data;
  int64_t row_stride; /* in elements; may be 0 or negative */
  sofa_dtype dtype;
} sofa_vdd_matrix;

/* `value` serves every row, unless `per_row` points to [batch] values. */
typedef struct {
  float value;
  const float *per_row;
} sofa_vdd_real;

typedef struct {
  int64_t value;
  const int64_t *per_row;
} sofa_vdd_count;

typedef struct {
  int64_t batch, vocab;
  sofa_vdd_matrix logits;
  sofa_vdd_matrix references[2]; /* for one reference, leave the second's data NULL */
  sofa_vdd_real alpha;           /* finite, 0 or more */
  sofa_vdd_real beta;            /* in [0, 1] */
} sofa_vdd_contrast;

typedef struct {
  sofa_vdd_real temperature; /* finite, 0 or more; 0 takes the best token, the lowest index on a tie */
  sofa_vdd_count top_k;      /* 0 keeps all; tokens that tie with the k-th are kept */
  sofa_vdd_real top_p;       /* in [0, 1]; 1 keeps all; lowest indices first on a tie */
  const float *uniform;      /* [batch] in [0, 1): the draw's place in the distribution, taken in token order */
} sofa_vdd_sampling;

enum { SOFA_DEVICE_CPU = 0, SOFA_DEVICE_CUDA = 1 };

typedef struct {
  int32_t device;  /* SOFA_DEVICE_CUDA means the calling thread's current device */
  int32_t threads; /* CPU: 0 for OpenMP's default */
  void *stream;    /* CUDA: a cudaStream_t, which may be capturing. A call is one launch, and does not wait. */
  void *workspace; /* aligned to 8 bytes; need not be cleared; serves one call at a time */
  size_t workspace_bytes;
} sofa_vdd_launch;

/* The workspace that a call needs, given the launch's device and threads. It may be 0, as it is for bad arguments. */
SOFA_API size_t sofa_vdd_logits_workspace(int64_t batch, int64_t vocab, const sofa_vdd_launch *launch);
SOFA_API size_t sofa_vdd_sample_workspace(int64_t batch, int64_t vocab, const sofa_vdd_launch *launch);

/* Writes [batch, vocab] scores. */
SOFA_API sofa_status sofa_vdd_logits(const sofa_vdd_contrast *contrast, float *scores, int64_t scores_row_stride,
                                     const sofa_vdd_launch *launch);

/* Writes [batch] tokens. */
SOFA_API sofa_status sofa_vdd_sample(const sofa_vdd_contrast *contrast, const sofa_vdd_sampling *sampling,
                                     int64_t *tokens, const sofa_vdd_launch *launch);

/* SOFA_OK if this build has CUDA kernels that can launch on the current device. */
SOFA_API sofa_status sofa_vdd_check_cuda(void);

#endif
