# Gives SOFA_DEVICE_CUDA to the CUDA source, run on the CPU.
target_sources(sofa_baseline PRIVATE kernels.cpp scheduler.cpp)
set_source_files_properties(kernels.cpp TARGET_DIRECTORY sofa_baseline PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}
  COMPILE_OPTIONS "-ffp-contract=off;-fno-strict-aliasing;-Wno-unknown-pragmas")
set_source_files_properties(scheduler.cpp TARGET_DIRECTORY sofa_baseline PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
