#include "common/cpu_level.h"

#include <atomic>
#include <cstring>
#include <iterator>

#include "common/status.h"

namespace sofa {
namespace {

constexpr const char* kLevelNames[] = {"generic", "avx2", "avx512", "avx512_bf16"};

// The builtin also checks that the operating system saves the registers. Every CPU with AVX2 has F16C.
CpuLevel best_level() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return CpuLevel::generic;
#ifdef SOFA_EMULATE_AVX512
  return CpuLevel::avx512_bf16;
#endif
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return CpuLevel::avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? CpuLevel::avx512_bf16 : CpuLevel::avx512;
#else
  return CpuLevel::generic;
#endif
}

// Intel's server cores have the BF16 dot product, but run it slower than the float32 multiply-adds it would replace.
CpuLevel fastest_level() {
  const CpuLevel best = best_level();
#ifdef __x86_64__
  if (best == CpuLevel::avx512_bf16 && __builtin_cpu_is("intel")) return CpuLevel::avx512;
#endif
  return best;
}

CpuLevel level_named(const char* name) {
  for (size_t level = 0; level < std::size(kLevelNames); ++level) {
    if (std::strcmp(name, kLevelNames[level]) == 0) return static_cast<CpuLevel>(level);
  }
  fail(SOFA_INVALID_ARGUMENT, "level must be generic, avx2, avx512 or avx512_bf16, got '%s'", name);
}

std::atomic<CpuLevel> current_level{fastest_level()};

}  // namespace

CpuLevel cpu_level() { return current_level.load(std::memory_order_relaxed); }

}  // namespace sofa

const char* sofa_cpu_level(void) { return sofa::kLevelNames[static_cast<int>(sofa::cpu_level())]; }

sofa_status sofa_set_cpu_level(const char* name) {
  using namespace sofa;
  return guarded([&] {
    const CpuLevel level = name ? level_named(name) : fastest_level();
    if (level > best_level()) fail(SOFA_UNSUPPORTED, "this CPU cannot run level '%s'", name);
    current_level = level;
  });
}
