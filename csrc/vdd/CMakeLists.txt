target_sources(sofa_baseline PRIVATE api.cpp)
sofa_add_per_level_sources(cpu/logits.cpp cpu/sample.cpp)

# No fused multiply-adds, here or in CUDA: every back end then gives the same bits, and breaks ties alike.
set_source_files_properties(cpu/logits.cpp cpu/sample.cpp TARGET_DIRECTORY sofa_generic
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

option(SOFA_EMULATE_CUDA "For tests: run the CUDA source on the CPU" OFF)
if(SOFA_EMULATE_CUDA)
  add_subdirectory(../tests/emulated_cuda emulated_cuda)
elseif(SOFA_CUDA AND CMAKE_CUDA_COMPILER_LOADED)
  target_sources(sofa_baseline PRIVATE cuda/launch.cu)
  set_source_files_properties(cuda/launch.cu TARGET_DIRECTORY sofa_baseline PROPERTIES COMPILE_OPTIONS --fmad=false)
else()
  target_sources(sofa_baseline PRIVATE no_cuda.cpp)
endif()
