// A task's view of the tensors: where its rows and keys are, which keys it takes, and how a finished row is written.
#pragma once

#include "attention/kernel.h"
#include "simd/simd.h"

#define SOFA_UNROLL _Pragma("GCC unroll 24")

namespace sofa::SOFA_ISA {

// Keys between two updates of the running softmax. Blocks start at multiples of this in a pass's list.
constexpr int kBlockKeys = 128;
constexpr int kCacheLine = 64;

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr int round_up(int x, int step) { return (x + step - 1) / step * step; }
constexpr int round_down(int x, int step) { return x / step * step; }

constexpr Range hull(Range a, Range b) { return {lesser(a.begin, b.begin), greater(a.end, b.end)}; }
constexpr Range overlap(Range a, Range b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }
constexpr bool is_empty(Range range) { return range.begin >= range.end; }

// Calls body with a value of the element type that dtype names.
template <class Body>
SOFA_INLINE void with_element(sofa_dtype dtype, Body body) {
  if (dtype == SOFA_FLOAT32) return body(float{});
  if (dtype == SOFA_FLOAT16) return body(Float16{});
  return body(BFloat16{});
}

// The vector at `first` of a row of `size` elements, with zeros past its end.
template <class Element>
SOFA_INLINE Floats load_padded(const Element* row, int first, int size) {
  if (__builtin_expect(first + kLanes <= size, 1)) return load(row + first);
  return first < size ? load(row + first, size - first) : Floats{};
}

// One K/V head's keys or values, indexed as a pass lists them. Indices past the list repeat its last key.
template <class Element>
struct KeyRows {
  const Element* data;
  int64_t stride;
  const Pass& pass;

  SOFA_INLINE const Element* operator[](int index) const {
    return data + pass.keys[lesser(index, pass.key_count - 1)] * stride;
  }
};

class TaskView {
 public:
  TaskView(const sofa_attention_args& args, const Task& task)
      : args(args), task(task), sequence(*task.sequence), dim(args.head_dim), group_(args.heads / args.kv_heads) {}

  const sofa_attention_args& args;
  const Task& task;
  const Sequence& sequence;
  const int dim;

  template <class Element>
  const Element* query(int row) const {
    return static_cast<const Element*>(args.q) + row_offset(args.q_strides, row);
  }

  template <class Element>
  KeyRows<Element> keys(const Pass& pass) const {
    return {static_cast<const Element*>(args.k) + head_offset(args.k_strides), args.k_strides.token, pass};
  }

  template <class Element>
  KeyRows<Element> values(const Pass& pass) const {
    return {static_cast<const Element*>(args.v) + head_offset(args.v_strides), args.v_strides.token, pass};
  }

  Range visible(const Pass& pass, int row) const { return pass.visible[(task.first_row + row) / group_]; }

  // This task's share of the keys that any of its rows sees: whole blocks, except at the two ends.
  Range share(const Pass& pass) const {
    Range seen = kEmptyRange;
    const int64_t last_query = (task.first_row + task.row_count - 1) / group_;
    for (int64_t query = task.first_row / group_; query <= last_query; ++query) seen = hull(seen, pass.visible[query]);
    if (is_empty(seen)) return {0, 0};
    const int first = seen.begin / kBlockKeys, blocks = (seen.end - 1) / kBlockKeys + 1 - first;
    const auto edge = [&](int part) { return (first + blocks * part / task.parts) * kBlockKeys; };
    return overlap(seen, {edge(task.part), edge(task.part + 1)});
  }

  // Takes a row's running softmax after its last key. `weighted` is readable to the end of its last vector.
  void finish(int row, const float* weighted, float maximum, float sum) const {
    if (task.parts == 1) return write_output(row, weighted, maximum, sum);
    float* to = partial(task.part, row);
    __builtin_memcpy(to, weighted, dim * sizeof(float));
    to[dim] = maximum;
    to[dim + 1] = sum;
  }

  float* partial(int part, int row) const {
    return task.partials + (part * task.row_count + row) * (dim + kPartialExtra);
  }

  void write_output(int row, const float* weighted, float maximum, float sum) const {
    with_element(args.dtype, [&](auto element) {
      auto* out = static_cast<decltype(element)*>(args.out) + row_offset(args.out_strides, row);
      const auto normalized = [&](int d) { return sum == 0 ? Floats{} : load(weighted + d) / sum; };
      int d = 0;
      for (const int size = dim; d + kLanes <= size; d += kLanes) store(out + d, normalized(d));
      if (d < dim) store(out + d, normalized(d), dim - d);
    });
    constexpr double kLn2 = 0.6931471805599453;
    if (args.lse) args.lse[row_offset(args.lse_strides, row)] = maximum * kLn2 + __builtin_logf(sum);
  }

 private:
  int64_t row_offset(const sofa_strides& strides, int row) const {
    const int64_t query = (task.first_row + row) / group_;
    const int64_t head = task.kv_head * group_ + (task.first_row + row) % group_;
    return sequence.batch_index * strides.batch + head * strides.head + (sequence.query_start + query) * strides.token;
  }

  int64_t head_offset(const sofa_strides& strides) const {
    return sequence.batch_index * strides.batch + task.kv_head * strides.head + sequence.key_start * strides.token;
  }

  const int64_t group_;
};

}  // namespace sofa::SOFA_ISA
