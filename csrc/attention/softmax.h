// The running softmax, in base 2.
#pragma once

#include "simd/simd.h"
#include "sofa_kernels/attention.h"

namespace sofa::SOFA_ISA {

// The maximum of a row that has seen no key. Being finite, it never makes infinity minus infinity.
constexpr float kNoMaximum = -__FLT_MAX__;

// A base-2 score is q.k * scale, then capped if there is a softcap.
struct ScoreScale {
  // The clamp keeps score / cap clear of denormals. A cap beyond it flattens every score, or touches none.
  explicit ScoreScale(const sofa_attention_args& args)
      : scale(args.scale * kLog2E),
        cap(args.softcap ? __builtin_fmin(__builtin_fmax(args.softcap, 1e-30), 1e30) * kLog2E : 0),
        inverse_cap(cap ? 1 / cap : 0) {}

  SOFA_INLINE Floats capped(Floats score) const { return cap * tanh(score * inverse_cap); }

  const float scale, cap, inverse_cap;
};

// A select, not a bias: a masked key loses whatever its score.
SOFA_INLINE Floats masked(Floats score, Ints key, Ints begin, Ints end) {
  return ((begin <= key) & (key < end)) ? score : splat(-kInfinity);
}

struct Rescale {
  Floats decay;  // multiplies what the row has summed so far
  Floats shift;  // a key of this block weighs exp2(score - shift)
};

// Folds a block's highest score into the running maximum. The pass's weight moves only the shift, so sigma costs
// nothing per key, and a weight of 0 needs no mask.
SOFA_INLINE Rescale raise_maximum(Floats& maximum, Floats highest, Floats log2_weight) {
  const Floats previous = maximum;
  maximum = max(highest + log2_weight, previous);
  // The outer max matters for huge scores, where taking the weight off again rounds by more than exp2's range.
  return {exp2(previous - maximum), max(highest, maximum - log2_weight)};
}

}  // namespace sofa::SOFA_ISA
