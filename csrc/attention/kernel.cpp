// One instruction-set level's attention kernel.
#include "attention/streamed.h"
#include "attention/tiled.h"

namespace sofa::SOFA_ISA {
namespace {

size_t scratch_bytes(int head_dim, int row_count) {
  return greater(TiledScratch(head_dim, row_count).bytes, kStreamedRows * sizeof(StreamedRow));
}

void attend(const sofa_attention_args& args, const Task& task, void* scratch) {
  const TaskView view(args, task);
  // Chosen by the sequence's rows: a task's own depend on the thread count.
  if (is_streamed(view.sequence.query_count * (args.heads / args.kv_heads), view.dim)) {
    with_element(args.dtype, [&](auto element) { StreamedAttention<decltype(element)>(view, scratch).run(); });
  } else {
    with_format(args.dtype, [&](auto format) { TiledAttention<decltype(format)>(view, scratch).run(); });
  }
}

void merge_parts(const sofa_attention_args& args, const Task& task) {
  const TaskView view(args, task);
  const int dim = view.dim;
  for (int row = 0; row < task.row_count; ++row) {
    float maximum = kNoMaximum, sum = 0, weighted[SOFA_ATTENTION_MAX_HEAD_DIM];
    __builtin_memset(weighted, 0, round_up(dim, kLanes) * sizeof(float));
    for (int part = 0; part < task.parts; ++part) maximum = __builtin_fmaxf(maximum, view.partial(part, row)[dim]);
    for (int part = 0; part < task.parts; ++part) {
      const float* partial = view.partial(part, row);
      const Floats decay = exp2(splat(partial[dim] - maximum));
      sum += decay[0] * partial[dim + 1];
      for (int d = 0; d < dim; d += kLanes)
        store(weighted + d, fma(load_padded(partial, d, dim), decay, load(weighted + d)));
    }
    view.write_output(row, weighted, maximum, sum);
  }
}

double burn(sofa_dtype dtype, int64_t steps) {
  return with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    constexpr int kChains = kRegisters * 3 / 4;
    volatile float opaque = 0;  // keeps the compiler from folding, merging or dropping the chains
    const Floats factor = splat(opaque);
    Floats chains[kChains];
    SOFA_UNROLL
    for (Floats& chain : chains) chain = splat(opaque);
    for (int64_t step = 0; step < steps; ++step) {
      SOFA_UNROLL
      for (Floats& chain : chains) chain = Format::multiply_add(chain, factor, chain);
    }
    SOFA_UNROLL
    for (Floats chain : chains) opaque = reduce_sum(chain);
    return 2.0 * Format::kPerWord * kLanes * kChains * steps;
  });
}

}  // namespace

const AttentionKernel& attention_kernel() {
  static constexpr AttentionKernel kernel{kTileRows, scratch_bytes, attend, merge_parts, burn};
  return kernel;
}

}  // namespace sofa::SOFA_ISA
