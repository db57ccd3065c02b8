target_sources(sofa_baseline PRIVATE arguments.cpp plan.cpp schedule.cpp)
sofa_add_per_level_sources(kernel.cpp)

# On Arm, GCC hoists a register block's loads until its sums spill.
target_compile_options(sofa_generic PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)

if(NOT OpenMP_CXX_FOUND)
  find_package(Threads REQUIRED)
  target_link_libraries(sofa_options INTERFACE Threads::Threads)
endif()
