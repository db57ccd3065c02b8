// Who sees what. The mask becomes up to three passes, each over a list of keys without padding. In a pass, a query
// sees one range of the list, at one weight, so the kernels know nothing of images, windows or padding.
//
//   pass           list         a query's range                        weight
//   causal         every key    from its window's start up to itself   1
//   own image      image keys   after itself, to the end of its image  1       (only for within = full)
//   later images   image keys   from there to the end of the list      sigma   (within = soft starts after itself)
#pragma once

#include <cstdint>
#include <vector>

#include "sofa_kernels/attention.h"

namespace sofa {

struct Range {
  int32_t begin, end;
};

// The identity of "lowest begin, highest end", so a hull needs no special case for it.
constexpr Range kEmptyRange{INT32_MAX, 0};

struct Pass {
  const int32_t* keys;  // positions, ascending
  int32_t key_count;
  const Range* visible;  // per query: indices into keys
  float log2_weight;
};

// One sequence of the batch, as the kernels read it.
struct Sequence {
  int64_t batch_index, query_start, key_start;
  int32_t query_count, key_count;
  int pass_count;
  Pass passes[3];
};

// A Sequence and the memory that it points to, which is linear in its length.
struct Plan {
  Sequence sequence;
  std::vector<int32_t> keys, image_keys;
  std::vector<Range> ranges[3];
};

// Throws if the sequence's spans or image ids are invalid.
void make_plan(const sofa_attention_args& args, int64_t batch_index, Plan& plan);

}  // namespace sofa
