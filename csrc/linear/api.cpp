#include <cinttypes>

#include "common/parallel.h"
#include "common/status.h"
#include "linear/kernel.h"
#include "linear/linear.h"

sofa_status sofa_linear_cpu(sofa_dtype dtype, const void* x, const void* weight, const void* bias, void* out,
                            int64_t rows, int64_t inputs, int64_t outputs, int32_t threads) {
  return sofa::guarded([&] {
    SOFA_REQUIRE(dtype >= SOFA_FLOAT32 && dtype <= SOFA_BFLOAT16, "dtype must be a sofa_dtype, got %d", dtype);
    SOFA_REQUIRE(rows > 0 && inputs > 0 && outputs > 0,
                 "rows, inputs and outputs must be positive, got %" PRId64 ", %" PRId64 " and %" PRId64, rows, inputs,
                 outputs);
    SOFA_REQUIRE(x && weight && out, "x, weight and out must not be NULL");
    SOFA_REQUIRE(threads >= 0, "threads must be 0 or more, got %d", threads);
    constexpr int64_t kTaskColumns = 64;
    const sofa::LinearArgs args{dtype, x, weight, bias, out, rows, inputs, outputs};
    const auto columns = SOFA_AT_CPU_LEVEL(linear_columns);
    sofa::parallel_for((outputs - 1) / kTaskColumns + 1, threads, [&](int64_t task, int) {
      columns(args, task * kTaskColumns, std::min(outputs, (task + 1) * kTaskColumns));
    });
  });
}
