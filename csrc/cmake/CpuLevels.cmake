# CPU kernels are compiled once per instruction-set level; common/cpu_level.h picks one at run time.

set(SOFA_FLAGS_generic "")
set(SOFA_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(SOFA_FLAGS_avx512 ${SOFA_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(SOFA_FLAGS_avx512_bf16 ${SOFA_FLAGS_avx512} -mavx512bf16)

option(SOFA_EMULATE_AVX512 "For tests: run the AVX-512 levels on AVX2, through SIMDe" OFF)
if(SOFA_EMULATE_AVX512)
  set(SOFA_FLAGS_avx512 ${SOFA_FLAGS_avx2} -Wno-psabi -Wno-ignored-attributes
    -include ${PROJECT_SOURCE_DIR}/tests/emulated_avx512.h)
  set(SOFA_FLAGS_avx512_bf16 ${SOFA_FLAGS_avx512} -DSOFA_EMULATE_BF16)
  target_compile_definitions(sofa_baseline PRIVATE SOFA_EMULATE_AVX512)
endif()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" SOFA_TARGETS_X86_64)
set(SOFA_CPU_LEVELS generic)
if(SOFA_TARGETS_X86_64)
  list(APPEND SOFA_CPU_LEVELS avx2 avx512 avx512_bf16)
endif()

# Lowest level first: the linker keeps the first copy of an inline function (std::max, say) that several levels
# emit, and that copy must run on every CPU that can reach it.
foreach(level ${SOFA_CPU_LEVELS})
  add_library(sofa_${level} OBJECT)
  target_link_libraries(sofa_${level} PRIVATE sofa_options)
  target_compile_definitions(sofa_${level} PRIVATE SOFA_ISA=${level})
  target_compile_options(sofa_${level} PRIVATE ${SOFA_FLAGS_${level}})
  target_sources(sofa_kernels PRIVATE $<TARGET_OBJECTS:sofa_${level}>)
endforeach()

# Compiles the given sources once per level. Each wraps its code in `namespace sofa::SOFA_ISA`.
function(sofa_add_per_level_sources)
  foreach(level ${SOFA_CPU_LEVELS})
    target_sources(sofa_${level} PRIVATE ${ARGN})
  endforeach()
endfunction()
