# Configures only where a compiler can build a trivial program. setup.py asks this first, so that a missing compiler
# gives an install without the library, while an error in our own source fails it.
cmake_minimum_required(VERSION 3.24)
project(probe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles([[
  #include <optional>
  #if defined(_WIN32) || (defined(__clang__) ? __clang_major__ < 10 : __GNUC__ < 10)
  #error
  #endif
  int main() { return std::optional<int>(0).value(); }
]] compiler_works)
if(NOT compiler_works)
  message(FATAL_ERROR "The library needs GCC or Clang, version 10 or later, on Linux or macOS")
endif()
