# A project of its own, which finds an installed libsofa_kernels:
#
#   cmake -S . -B build -Dsofa_kernels_DIR="$(python -c 'from sofa_kernels import native; print(native.cmake_dir())')"
#   cmake --build build && build/vdd
cmake_minimum_required(VERSION 3.24)
project(sofa_kernels_example LANGUAGES C)

find_package(sofa_kernels 0.1 REQUIRED)

add_executable(vdd vdd.c)
set_target_properties(vdd PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(vdd PRIVATE sofa_kernels::sofa_kernels)
