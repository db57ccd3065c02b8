#pragma once

#include <cstdint>
#include <cstring>

inline _Float16 __ushort_as_half(uint16_t bits) {
  _Float16 value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline float __half2float(_Float16 value) { return value; }
