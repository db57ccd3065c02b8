// sofa_linear_cpu on exactly sized buffers, for the sanitizers, at every level that runs here. Prints the levels.
#include <cstdio>
#include <cstring>
#include <vector>

#include "linear/linear.h"
#include "random.h"

namespace {

// Values from -1 to 1 keep every sum a small integer, which all three types hold exactly.
std::vector<char> encode(const std::vector<int>& values, sofa_dtype dtype) {
  const size_t size = dtype == SOFA_FLOAT32 ? 4 : 2;
  std::vector<char> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const float value = static_cast<float>(values[i]);
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    if (dtype == SOFA_BFLOAT16) bits >>= 16;
    if (dtype == SOFA_FLOAT16 && bits) bits = (bits >> 31 << 15) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

bool passes(Random& random) {
  const sofa_dtype dtype = random.between(SOFA_FLOAT32, SOFA_BFLOAT16);
  const int rows = random.between(1, 8), inputs = random.between(1, 70), outputs = random.between(1, 140);
  std::vector<int> x(rows * inputs), weight(outputs * inputs), bias(random.one_in(2) ? outputs : 0), expected;
  for (auto* values : {&x, &weight, &bias}) {
    for (int& value : *values) value = random.between(-1, 1);
  }
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < outputs; ++column) {
      expected.push_back(bias.empty() ? 0 : bias[column]);
      for (int i = 0; i < inputs; ++i) expected.back() += x[row * inputs + i] * weight[column * inputs + i];
    }
  }
  const std::vector<char> wanted = encode(expected, dtype);
  std::vector<char> out(wanted.size(), 1);
  const sofa_status status = sofa_linear_cpu(dtype, encode(x, dtype).data(), encode(weight, dtype).data(),
                                             bias.empty() ? nullptr : encode(bias, dtype).data(), out.data(), rows,
                                             inputs, outputs, random.between(1, 2));
  return status == SOFA_OK && out == wanted;
}

}  // namespace

int main() {
  for (const char* level : {"generic", "avx2", "avx512", "avx512_bf16"}) {
    if (sofa_set_cpu_level(level) != SOFA_OK) continue;
    for (unsigned seed = 0; seed < 200; ++seed) {
      if (Random random(seed); !passes(random)) return std::printf("wrong at level %s, seed %u\n", level, seed), 1;
    }
    std::printf("%s ", level);
  }
  return sofa_linear_cpu(SOFA_FLOAT32, nullptr, nullptr, nullptr, nullptr, 1, 1, 1, 0) != SOFA_INVALID_ARGUMENT;
}
