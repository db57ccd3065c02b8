# Enables CUDA where there is an nvcc that builds a trivial program. CUDAARCHS or CMAKE_CUDA_ARCHITECTURES chooses the
# architectures; otherwise all that this nvcc lists from sm_75 up are built, with PTX for later ones.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(SOFA_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT SOFA_NVCC)
    message(STATUS "No nvcc was found, so the library will have no CUDA kernels")
    return()
  endif()
  set(ENV{CUDACXX} ${SOFA_NVCC})
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "$ENV{CUDACXX} cannot build a trivial program, so the library will have no CUDA kernels")
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
if(NOT nvcc_version MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  message(WARNING "${CMAKE_CUDA_COMPILER} is not nvcc 12 or later, so the library will have no CUDA kernels")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The source differs only at sm_80 and sm_90, so nvcc's slow front end runs three times,
  # not once for each architecture.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE listed COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" listed "${listed}")
  set(gencode -gencode=arch=compute_90,code=compute_90 --threads=0)
  foreach(architecture ${listed})
    if(architecture GREATER_EQUAL 90)
      list(APPEND gencode -gencode=arch=compute_90,code=sm_${architecture})
    elseif(architecture GREATER_EQUAL 80)
      list(APPEND gencode -gencode=arch=compute_80,code=sm_${architecture})
    elseif(architecture GREATER_EQUAL 75)
      list(APPEND gencode -gencode=arch=compute_75,code=sm_${architecture})
    endif()
  endforeach()
  target_compile_options(sofa_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${gencode}>")
endif()

# A static runtime, so that the library loads where there is no toolkit, and beside any version that PyTorch ships.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(SOFA_WERROR)
  target_compile_options(sofa_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()
