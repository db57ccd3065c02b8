cmake_minimum_required(VERSION 3.24)

file(STRINGS include/sofa_kernels/base.h version_line REGEX "#define SOFA_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(sofa_kernels VERSION ${version} LANGUAGES CXX)

option(SOFA_CUDA "Build the CUDA kernels where nvcc is found" ON)
option(SOFA_OPENMP "Run CPU kernels on several threads where the compiler has OpenMP" ON)
option(SOFA_WERROR "Treat compiler warnings as errors" OFF)
set(SOFA_SANITIZE "" CACHE STRING "Sanitizers for host code, as -fsanitize takes them: address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# What every object of the library is compiled with.
add_library(sofa_options INTERFACE)
target_include_directories(sofa_options INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_options(sofa_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${SOFA_WERROR}>:-Werror>>")
if(SOFA_SANITIZE)
  target_compile_options(sofa_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SOFA_SANITIZE};-fno-sanitize-recover=all;-g1>")
  target_link_options(sofa_options INTERFACE -fsanitize=${SOFA_SANITIZE})
endif()
if(SOFA_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(sofa_options INTERFACE OpenMP::OpenMP_CXX)
  endif()
endif()
if(SOFA_CUDA)
  include(cmake/Cuda.cmake)
endif()

# Sources that are compiled once, for any CPU. Linked first, for the reason given in cmake/CpuLevels.cmake.
add_library(sofa_baseline OBJECT common/status.cpp common/cpu_level.cpp)
target_link_libraries(sofa_baseline PRIVATE sofa_options)

add_library(sofa_kernels SHARED $<TARGET_OBJECTS:sofa_baseline>)
add_library(sofa_kernels::sofa_kernels ALIAS sofa_kernels)
target_link_libraries(sofa_kernels PRIVATE $<BUILD_INTERFACE:sofa_options>)
target_include_directories(sofa_kernels PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

if(NOT APPLE)
  # Only the C interface is exported: the CUDA runtime inside must not stand in for the caller's own.
  target_link_options(sofa_kernels PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
endif()

include(cmake/CpuLevels.cmake)
add_subdirectory(vdd)
add_subdirectory(attention)
add_subdirectory(linear)
include(cmake/Install.cmake)
