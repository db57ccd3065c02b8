target_sources(sofa_baseline PRIVATE arguments.cpp plan.cpp schedule.cpp)
sofa_add_per_level_sources(kernel.cpp)
