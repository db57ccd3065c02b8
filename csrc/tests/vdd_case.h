// One random VDD call. Arrays end where the call must stop, for AddressSanitizer; what lies before and between rows is
// NaN, which would show in the results.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "random.h"
#include "sofa_kernels.h"

class Matrix {
 public:
  Matrix(Random& random, sofa_dtype dtype, int batch, int vocab, bool may_repeat) : dtype_(dtype) {
    stride_ = may_repeat && random.one_in(12) ? 0 : vocab + random.pick({0, 0, 0, 1, 2, 7});
    const int lead = random.pick({0, 0, 1, 2, 3});
    const int64_t reach = stride_ * (batch - 1);
    const bool backwards = random.one_in(8);
    origin_ = lead + (backwards ? reach : 0);
    if (backwards) stride_ = -stride_;
    bytes.assign((lead + reach + vocab) * width(), -1);
  }

  sofa_vdd_matrix view() const { return {&bytes[origin_ * width()], stride_, dtype_}; }

  // Rounds toward zero.
  void set(int row, int token, float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    if (dtype_ == SOFA_BFLOAT16) bits >>= 16;
    if (dtype_ == SOFA_FLOAT16) {
      const float size = std::fabs(value);
      const uint32_t normal = ((bits & 0x7fffffff) >> 13) - (112 << 10);
      const uint32_t beyond = std::isnan(value) ? 0x7e00 : std::isinf(value) ? 0x7c00 : 0x7bff;
      bits = (bits >> 16 & 0x8000) | (size < 0x1p-14f ? uint32_t(size * 0x1p24f) : size < 65536 ? normal : beyond);
    }
    std::memcpy(&bytes[offset(row, token)], &bits, width());
  }

  float get(int row, int token) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[offset(row, token)], width());
    if (dtype_ == SOFA_FLOAT16) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      const float finite = (exponent ? (1024 + fraction) * float(1 << (exponent - 1)) : fraction) * 0x1p-24f;
      return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
    }
    bits <<= 32 - 8 * width();
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }

  void erase(int row, int vocab) { std::memset(&bytes[offset(row, 0)], -1, vocab * width()); }

  std::vector<signed char> bytes;

 private:
  int width() const { return dtype_ == SOFA_FLOAT32 ? 4 : 2; }
  int64_t offset(int row, int token) const { return (origin_ + row * stride_ + token) * width(); }

  sofa_dtype dtype_;
  int64_t stride_, origin_;
};

// A parameter of every row, passed as one value or as an array.
template <class Value>
struct Parameter : std::vector<Value> {
  bool per_row = false;

  void choose(Random& random, int batch, std::initializer_list<Value> options) {
    per_row = random.one_in(2);
    this->assign(batch, random.pick(options));
    for (int row = 1; per_row && row < batch; ++row) (*this)[row] = random.pick(options);
  }

  const Value* rows() const { return per_row ? this->data() : nullptr; }
};

struct Case {
  int batch, vocab;
  std::vector<Matrix> inputs;  // the logits, then the references
  Parameter<float> alpha, beta, temperature, top_p;
  Parameter<int64_t> top_k;
  std::vector<float> uniform;

  // Sizes straddle the kernels' chunks, lists and teams.
  Case(Random& random, int most_tokens) {
    vocab = random.pick({random.between(1, 9), random.between(60, 200), random.between(2000, 9000),
                         random.between(32768, 32776), random.between(32768, most_tokens), most_tokens});
    batch = random.between(1, vocab > 70000 ? 1 : vocab > 9000 ? 2 : 3);
    const sofa_dtype usual = random.between(SOFA_FLOAT32, SOFA_BFLOAT16);
    for (int count = random.between(2, 3); count > 0; --count) {
      inputs.emplace_back(random, random.one_in(5) ? random.between(0, 2) : usual, batch, vocab, true);
    }
    for (int row = 0; row < batch; ++row) fill(random, row);
    alpha.choose(random, batch, {0, 0.3f, 1, 1, 2.5f});
    beta.choose(random, batch, {0, 0, 1e-3f, 0.1f, 0.1f, 1});
    temperature.choose(random, batch, {0, 1e-42f, 1e-5f, 0.7f, 0.7f, 1, 1, 1, 4, FLT_MAX});
    top_k.choose(random, batch, {0, 0, 0, 0, 1, 5, 50, 300, random.between(1, vocab), vocab, INT64_MAX});
    top_p.choose(random, batch, {0, 1e-9f, 0.3f, 0.9f, 0.9f, 0.999f, 1, 1, 1});
    for (int row = 0; row < batch; ++row) {
      uniform.push_back(random.one_in(4) ? random.pick({0.0f, 1 - 0x1p-24f}) : (random() >> 8) * 0x1p-24f);
    }
  }

  sofa_vdd_contrast contrast() const {
    const sofa_vdd_matrix second = inputs.size() > 2 ? inputs[2].view() : sofa_vdd_matrix{};
    return {
        batch, vocab, inputs[0].view(), {inputs[1].view(), second}, {alpha[0], alpha.rows()}, {beta[0], beta.rows()}};
  }

  sofa_vdd_sampling sampling() const {
    return {{temperature[0], temperature.rows()}, {top_k[0], top_k.rows()}, {top_p[0], top_p.rows()}, uniform.data()};
  }

 private:
  void fill(Random& random, int row) {
    enum Kind { kPeaked, kSmooth, kTied, kConstant, kRising, kLone };
    const Kind kind = random.pick({kPeaked, kPeaked, kSmooth, kSmooth, kTied, kConstant, kRising, kLone});
    const float base = random.pick({0.0f, 0.0f, -30.0f, 20.0f});
    for (Matrix& matrix : inputs) {
      const bool is_logits = &matrix == &inputs[0];
      for (int token = 0; token < vocab; ++token) {
        const uint32_t bits = random();
        const float noise = (int(bits & 1023) + int(bits >> 10 & 1023) + int(bits >> 20 & 1023) - 1535) / 512.0f;
        const float values[] = {
            4 * noise, noise, std::trunc(noise), 0, 9.0f * token / vocab, is_logits ? -INFINITY : 0};
        matrix.set(row, token, base ? base + values[kind] : values[kind]);
      }
      const auto place = [&] { return random.pick({0, vocab - 1, random.between(0, vocab - 1)}); };
      if (kind == kLone) matrix.set(row, place(), 1);
      if (random.one_in(3)) matrix.set(row, place(), base + 5);
      if (random.one_in(4)) matrix.set(row, place(), random.pick({-INFINITY, -FLT_MAX}));
      if (random.one_in(is_logits ? 12 : 3)) matrix.set(row, place(), random.pick({NAN, -NAN, INFINITY}));
    }
  }
};
