// Argument rules that the entry points share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/status.h"

namespace sofa {

constexpr int kMaxThreads = 4096;

inline void check_aligned(const char* name, const void* pointer, size_t alignment) {
  SOFA_REQUIRE(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, "%s must be aligned to %zu bytes, got %p", name,
               alignment, pointer);
}

}  // namespace sofa
