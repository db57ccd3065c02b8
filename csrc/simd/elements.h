// The 16-bit element types. They carry no code, so every instruction-set level shares them.
#pragma once

#include <cstdint>

namespace sofa {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

}  // namespace sofa
