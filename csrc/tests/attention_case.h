// One random call of sofa_attention_cpu. Every array is exactly as long as the call may touch, so that
// AddressSanitizer sees any stray access.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "random.h"
#include "sofa_kernels.h"

// A [batch, heads, tokens, dim] tensor with its outer axes in any order and direction, and gaps between them.
class Array {
 public:
  static constexpr float kUntouched = 64;

  Array() = default;

  Array(Random& random, sofa_dtype dtype, int batch, int heads, int tokens, int dim, bool may_repeat) : dtype_(dtype) {
    std::pair<int, int64_t*> axes[] = {{batch, &strides.batch}, {heads, &strides.head}, {tokens, &strides.token}};
    std::shuffle(std::begin(axes), std::end(axes), random);
    int64_t extent = dim;
    for (const auto& [size, stride] : axes) {
      const int64_t step = may_repeat && random.one_in(12) ? 0 : extent + random.pick({0, 0, 1, 5});
      const int64_t reach = step * std::max(size - 1, 0);
      *stride = random.one_in(6) ? -step : step;
      if (*stride < 0) origin_ += reach;
      extent += reach;
    }
    values_.resize(extent);
    bytes.resize(extent * width());
    for (int64_t i = 0; i < extent; ++i) set(i, random.between(-64, 64) / 32.0f);  // exact in every dtype
  }

  size_t size() const { return values_.size(); }
  int64_t index(int b, int h, int t) const {
    return origin_ + b * strides.batch + h * strides.head + t * strides.token;
  }
  const float* row(int b, int h, int t) const { return &values_[index(b, h, t)]; }
  void* data() { return &bytes[origin_ * width()]; }

  void set(int64_t i, float value) {
    values_[i] = value;
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    const uint32_t half = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
    if (dtype_ == SOFA_FLOAT16) bits = value == 0 ? 0 : std::isnan(value) ? 0x7e00 : half;
    if (dtype_ == SOFA_BFLOAT16) bits >>= 16;
    std::memcpy(&bytes[i * width()], &bits, width());
  }

  void fill(float value) {
    for (size_t i = 0; i < size(); ++i) set(i, value);
  }

  bool is_near(const std::vector<double>& expected, double tolerance) const {
    for (size_t i = 0; i < size(); ++i) {
      const double actual = stored(i);
      if (actual != expected[i] && !(std::fabs(actual - expected[i]) <= tolerance)) return false;
    }
    return true;
  }

  sofa_strides strides{};
  std::vector<char> bytes;

 private:
  int width() const { return dtype_ == SOFA_FLOAT32 ? 4 : 2; }

  float stored(int64_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * width()], width());
    if (dtype_ == SOFA_FLOAT16) {
      const int exponent = bits >> 10 & 31, fraction = bits & 1023;
      return (bits >> 15 ? -1 : 1) * std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    }
    bits <<= 32 - 8 * width();
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }

  sofa_dtype dtype_ = SOFA_FLOAT32;
  int64_t origin_ = 0;
  std::vector<float> values_;
};

class Case {
 public:
  explicit Case(Random& random) {
    choose_shapes(random);
    choose_options(random);
    make_tensors(random);
    if (!args.unmasked && !random.one_in(8)) make_images(random);
    if (random.one_in(2)) make_padding(random);
  }

  int query_start(int b) const { return args.query_starts ? query_starts_[b] : 0; }
  int key_start(int b) const { return args.key_starts ? key_starts_[b] : 0; }
  int query_count(int b) const { return args.query_starts ? query_starts_[b + 1] - query_start(b) : args.query_length; }
  int key_count(int b) const { return args.key_starts ? key_starts_[b + 1] - key_start(b) : args.key_length; }
  bool is_padding(int b, int key) const { return args.key_mask && !key_mask_[b * args.key_mask_stride + key]; }
  int image(int b, int position) const { return ids_.empty() || position < 0 ? -1 : ids_[b * longest_ + position]; }

  bool has_valid_images() const {
    for (int b = 0; b < args.batch; ++b) {
      std::vector<int> cover(key_count(b)), finished;
      for (int s = 0; s < args.span_count; ++s) {
        const sofa_span span = spans_[b * args.spans_stride + s];
        if (span.start == span.end) continue;
        if (span.start < 0 || span.start > span.end || span.end > key_count(b) || span.image < 0) return false;
        for (int key = span.start; key < span.end; ++key) {
          if (cover[key]++) return false;
        }
      }
      for (int key = 0, current = -1; key < key_count(b); ++key) {
        if (image(b, key) < 0 || image(b, key) == current) continue;
        finished.push_back(current);
        current = image(b, key);
        if (std::count(finished.begin(), finished.end(), current)) return false;
      }
    }
    return true;
  }

  sofa_attention_args args{};
  Array q, k, v, out, lse;

 private:
  void choose_shapes(Random& random) {
    args.batch = random.between(1, 3);
    args.kv_heads = random.between(1, 2);
    args.heads = args.kv_heads * random.pick({1, 1, 2, 3});
    const int keys = random.pick({random.between(0, 9), random.between(10, 70), random.between(120, 270), 2100});
    const int few = random.between(0, 13);
    const int queries = keys > 1000 ? few : random.pick({keys, keys, keys + 2, few, random.between(0, keys)});
    // Large head dims go with small lengths, to keep the definition quick.
    const int most_dim = std::clamp<int>(1e6 / (1 + args.batch * args.heads * queries * keys), 16, 512);
    args.head_dim = random.one_in(2) ? random.between(1, most_dim) : 16 * random.between(1, most_dim / 16);
    args.query_length = queries;
    args.key_length = longest_ = keys;
    if (!random.one_in(4)) return;
    query_starts_ = key_starts_ = std::vector<int32_t>(args.batch + 1);
    for (int b = 0; b < args.batch; ++b) {
      const int key_count = b ? random.between(0, keys) : keys;
      args.key_length = key_starts_[b + 1] = key_starts_[b] + key_count;
      args.query_length = query_starts_[b + 1] = query_starts_[b] + std::min(queries, key_count + few % 2);
    }
    args.query_starts = query_starts_.data();
    args.key_starts = key_starts_.data();
  }

  void choose_options(Random& random) {
    args.dtype = random.between(SOFA_FLOAT32, SOFA_BFLOAT16);
    args.scale = random.pick({1.0, 1.0, 2.0, -1.0, 0.0}) / std::sqrt(args.head_dim);
    args.softcap = random.pick({0.0, 0.0, 0.0, 1.5, 50.0});
    args.within = random.between(SOFA_WITHIN_CAUSAL, SOFA_WITHIN_FULL);
    args.unmasked = random.one_in(12);
    if (!args.unmasked) args.window = random.pick<int64_t>({0, 0, 0, 1, random.between(1, longest_ + 1), INT64_MAX});
    sigmas_.resize(args.batch);
    for (float& sigma : sigmas_) sigma = random.pick({0.0f, 1e-3f, 0.5f, 0.5f, 1.0f});
    args.sigma = sigmas_[0];
    args.sigmas = random.one_in(2) ? sigmas_.data() : nullptr;
    args.sigmas_stride = random.between(0, 1);
  }

  void make_tensors(Random& random) {
    const auto make = [&](Array& array, sofa_strides& strides, int heads, int tokens, bool input) {
      const bool is_lse = &array == &lse;
      array = Array(random, is_lse ? SOFA_FLOAT32 : args.dtype, args.query_starts ? 1 : args.batch, heads, tokens,
                    is_lse ? 1 : args.head_dim, input);
      if (args.query_starts) array.strides.batch = 0;
      strides = array.strides;
      return array.data();
    };
    args.q = make(q, args.q_strides, args.heads, args.query_length, true);
    args.k = make(k, args.k_strides, args.kv_heads, args.key_length, true);
    args.v = make(v, args.v_strides, args.kv_heads, args.key_length, true);
    args.out = make(out, args.out_strides, args.heads, args.query_length, false);
    args.lse = static_cast<float*>(make(lse, args.lse_strides, args.heads, args.query_length, false));
    if (random.one_in(3)) args.lse = nullptr;
  }

  void make_images(Random& random) {
    const int slots = random.between(1, 9);
    spans_.assign(args.batch * slots, {7, 7, -7});
    for (int b = 0; b < args.batch; ++b) {
      sofa_span* row = &spans_[b * slots];
      for (int s = 0, at = std::max(0, key_count(b) - random.pick({longest_, longest_, 12})), image = 99; s < slots;
           ++s) {
        const int start = at + random.pick({0, 0, 1, 9});
        at = std::min(key_count(b), start + random.pick({1, 3, 24, random.between(1, 1 + longest_ / 2)}));
        if (start < at) row[s] = {start, at, image -= !random.one_in(3)};
      }
      std::shuffle(row, row + slots, random);
    }
    if (random.one_in(3)) damage(random, spans_[random.between(0, spans_.size() - 1)]);

    ids_.assign(args.batch * longest_, random.pick({-1, INT32_MIN}));
    for (size_t s = 0; s < spans_.size(); ++s) {
      const int end = std::min(spans_[s].end, longest_);
      for (int key = std::max(spans_[s].start, 0); key < end; ++key) ids_[s / slots * longest_ + key] = spans_[s].image;
    }
    if (longest_ && random.one_in(3)) {
      args.image_ids = ids_.data();
      args.image_ids_stride = longest_;
    } else {
      args.spans = spans_.data();
      args.span_count = args.spans_stride = slots;
    }
  }

  void damage(Random& random, sofa_span& span) const {
    int32_t& field = *random.pick({&span.start, &span.end, &span.image});
    field = random.pick({field - 1, field + 1, field + 2, -1, longest_, longest_ + 1, INT32_MIN, INT32_MAX});
  }

  void make_padding(Random& random) {
    const bool shared = random.one_in(3);
    key_mask_.resize((shared ? 1 : args.batch) * longest_);
    const int left = random.pick({0, random.between(0, longest_)}), rarity = random.pick({1, 2, 20, 20});
    for (size_t i = 0; i < key_mask_.size(); ++i) key_mask_[i] = int(i % longest_) >= left && !random.one_in(rarity);
    args.key_mask = key_mask_.data();
    args.key_mask_stride = shared ? 0 : longest_;

    for (Array* array : {&k, &v}) {
      if (!array->strides.token || (!array->strides.batch && !args.key_starts)) continue;  // real keys share these rows
      for (int b = 0; b < args.batch; ++b) {
        for (int key = 0; key < key_count(b); ++key) {
          if (is_padding(b, key)) array->set(array->index(b, 0, key_start(b) + key), NAN);
        }
      }
    }
  }

  int longest_;
  std::vector<int32_t> query_starts_, key_starts_, ids_;
  std::vector<sofa_span> spans_;
  std::vector<uint8_t> key_mask_;
  std::vector<float> sigmas_;
};
