// Chooses, at run time, among the copies of a kernel that cmake/CpuLevels.cmake compiles.
//
//   namespace sofa { SOFA_DECLARE_PER_LEVEL(void kernel(const Args&)) }   // in a header
//   namespace sofa::SOFA_ISA { void kernel(const Args&) { ... } }         // in the per-level source
//   SOFA_AT_CPU_LEVEL(kernel)(args);                                      // in the caller
#pragma once

namespace sofa {

enum class CpuLevel { generic, avx2, avx512, avx512_bf16 };

CpuLevel cpu_level();

}  // namespace sofa

#ifdef __x86_64__
#define SOFA_DECLARE_PER_LEVEL(...)       \
  namespace generic { __VA_ARGS__; }      \
  namespace avx2 { __VA_ARGS__; }         \
  namespace avx512 { __VA_ARGS__; }       \
  namespace avx512_bf16 { __VA_ARGS__; }
#define SOFA_AT_CPU_LEVEL(name)                                                                 \
  ([] {                                                                                         \
    constexpr decltype(&::sofa::generic::name) copies[] = {                                     \
        ::sofa::generic::name, ::sofa::avx2::name, ::sofa::avx512::name, ::sofa::avx512_bf16::name}; \
    return copies[static_cast<int>(::sofa::cpu_level())];                                       \
  }())
#else
#define SOFA_DECLARE_PER_LEVEL(...) namespace generic { __VA_ARGS__; }
#define SOFA_AT_CPU_LEVEL(name) (::sofa::generic::name)
#endif
