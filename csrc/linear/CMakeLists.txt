target_sources(sofa_baseline PRIVATE api.cpp)
sofa_add_per_level_sources(kernel.cpp)
