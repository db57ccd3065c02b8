// What the scheduler asks of each instruction-set level.
#pragma once

#include <cstddef>

#include "attention/plan.h"
#include "common/cpu_level.h"

namespace sofa {

// Some rows of one K/V head. Rows count the query heads that share it fastest, row = query * group + head in group,
// so the whole group reads each key once.
struct Task {
  const Sequence* sequence;
  int64_t kv_head, first_row;
  int32_t row_count;
  // When few rows face many keys, `parts` tasks each take a share of the keys and leave their running softmax in
  // `partials`, [parts, row_count, head_dim + kPartialExtra], for merge_parts.
  int32_t part, parts;
  float* partials;
};

constexpr int kPartialExtra = 2;  // the maximum and the sum
constexpr size_t kScratchAlignment = 64;

struct AttentionKernel {
  int tile_rows;  // a row's bits are the same in any task that starts at a multiple of this
  size_t (*scratch_bytes)(int head_dim, int row_count);
  void (*attend)(const sofa_attention_args&, const Task&, void* scratch);
  void (*merge_parts)(const sofa_attention_args&, const Task&);
  double (*burn)(sofa_dtype, int64_t steps);  // runs bare multiply-adds, and returns their number of operations
};

SOFA_DECLARE_PER_LEVEL(const AttentionKernel& attention_kernel())

}  // namespace sofa
