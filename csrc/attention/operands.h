// How the two matrix products hold their operands, as 32-bit words: one float32, or two bfloat16.
#pragma once

#include "attention/rows.h"

namespace sofa::SOFA_ISA {

struct FloatWords {
  static constexpr int kPerWord = 1;
  static constexpr bool kScaledQueries = true;

  template <class Body>
  static SOFA_INLINE void with_input(sofa_dtype dtype, Body body) {
    with_element(dtype, body);
  }

  // A vector of a query's or a key's words.
  template <class Element>
  static SOFA_INLINE Floats load_words(const Element* row, int first_word, int dim) {
    return load_padded(row, first_word, dim);
  }

  // Words from kPerWord consecutive keys' weights or values.
  static SOFA_INLINE Floats join(const Floats (&keys)[1]) { return keys[0]; }

  static SOFA_INLINE Floats broadcast(const float* word) { return splat(*word); }
  static SOFA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return fma(a, b, c); }
};

#ifdef SOFA_BF16_DOT
struct PairWords {
  static constexpr int kPerWord = 2;
  static constexpr bool kScaledQueries = false;  // that would round them, so the scores are scaled

  template <class Body>
  static SOFA_INLINE void with_input(sofa_dtype, Body body) {
    body(BFloat16{});
  }

  static SOFA_INLINE Floats load_words(const BFloat16* row, int first_word, int dim) {
    const int left = dim - 2 * first_word;
    if (left >= 2 * kLanes) return read<Floats>(row + 2 * first_word);
    Floats words{};
    if (left > 0) __builtin_memcpy(&words, row + 2 * first_word, left * sizeof(BFloat16));
    return words;
  }

  // Rounds weights to nearest; values are bfloat16 already and pass unchanged.
  static SOFA_INLINE Floats join(const Floats (&keys)[2]) {
    return (Floats)((((Words)keys[0] + 0x8000u) >> 16) | (((Words)keys[1] + 0x8000u) & 0xffff0000u));
  }

  static SOFA_INLINE Floats broadcast(const float* word) { return (Floats)(Words{} + read<uint32_t>(word)); }
  static SOFA_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return dot_pairs(a, b, c); }
};
#endif

// Calls body with the operand format for dtype.
template <class Body>
SOFA_INLINE auto with_format([[maybe_unused]] sofa_dtype dtype, Body body) {
#ifdef SOFA_BF16_DOT
  if (dtype == SOFA_BFLOAT16) return body(PairWords{});
#endif
  return body(FloatWords{});
}

// A packed block of K is [key][word]. One of V is cut into panels, [d / 8][key word][d % 8], so that its product
// also reads memory in order. The extra line keeps panels out of each other's cache sets.
constexpr int kPanelWords = 8;
constexpr int kPanelStride = kBlockKeys * kPanelWords + kCacheLine / sizeof(float);

constexpr int padded_words(int words) { return round_up(words, greater(kLanes, kPanelWords)); }
constexpr int panel_offset(int key, int word) {
  return word / kPanelWords * kPanelStride + key * kPanelWords + word % kPanelWords;
}

SOFA_INLINE void store_in_panels(float* panels, int key, int first_word, Floats words) {
  constexpr int kPiece = lesser(kLanes, kPanelWords);
  SOFA_UNROLL
  for (int lane = 0; lane < kLanes; lane += kPiece) {
    __builtin_memcpy(panels + panel_offset(key, first_word + lane), reinterpret_cast<char*>(&words) + 4 * lane,
                     4 * kPiece);
  }
}

// Packs `wanted`, in indices from the start of `block`. K's words run along the head dim, and V's across keys.
template <class Format>
void pack_block(const TaskView& view, const Pass& pass, int block, Range wanted, float* packed_keys,
                float* value_panels) {
  constexpr int kPerWord = Format::kPerWord;
  const int dim = view.dim, key_words = padded_words((dim + kPerWord - 1) / kPerWord), value_words = padded_words(dim);
  Format::with_input(view.args.dtype, [&](auto element) {
    using Element = decltype(element);
    const KeyRows<Element> keys = view.keys<Element>(pass), values = view.values<Element>(pass);
    for (int key = round_down(wanted.begin, kPerWord); key < wanted.end; key += kPerWord) {
      const Element* value_rows[kPerWord];
      for (int i = 0; i < kPerWord; ++i) {
        value_rows[i] = values[block + key + i];
        const Element* row = keys[block + key + i];
        for (int word = 0; word < key_words; word += kLanes) {
          store(packed_keys + (key + i) * key_words + word, Format::load_words(row, word, dim));
        }
      }
      for (int d = 0; d < value_words; d += kLanes) {
        Floats parts[kPerWord];
        for (int i = 0; i < kPerWord; ++i) parts[i] = load_padded(value_rows[i], d, dim);
        store_in_panels(value_panels, key / kPerWord, d, Format::join(parts));
      }
    }
  });
}

}  // namespace sofa::SOFA_ISA
