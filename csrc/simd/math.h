// Elementary functions on vectors, good to a few float32 roundings. NaN in gives NaN out.
// Only for simd/variant.cpp.
#pragma once

#include "simd/vector.h"

namespace fastrl {
namespace {

// Within this distance of zero, exp(x) is a normal float.
constexpr float kExpRange = 87;

// exp(x) = power * (1 + excess). Kept apart, the two also give exp(x) - 1 without cancellation.
template <class V>
struct ExpParts {
  V power;
  V excess;
};

// Writes x as n ln 2 + r with |r| <= ln 2 / 2. Needs |x| <= kExpRange.
template <class V>
ExpParts<V> SplitExp(V x) {
  // Floats near 1.5 * 2^23 are integers, so the sum ends in n + 127: the exponent bits of 2^n.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kLog2E = 1.44269504f;
  // The first part of ln 2 is short enough for its product with n to be exact.
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 1.42860682e-6f;

  const V rounded = x * kLog2E + kRounder;
  const V n = rounded - kRounder;
  const V r = x - n * kLn2High - n * kLn2Low;
  // Taylor's series to r^7, in pairs of terms that do not wait for each other.
  const V r2 = r * r;
  const V tail = (1.f / 24 + r * (1.f / 120)) + r2 * (1.f / 720 + r * (1.f / 5040));
  const V excess = r + r2 * ((1.f / 2 + r * (1.f / 6)) + r2 * tail);
  return {__builtin_bit_cast(V, __builtin_bit_cast(Bits<V>, rounded) << 23), excess};
}

// Needs |x| <= kExpRange.
template <class V>
V ExpMinusOne(V x) {
  const auto [power, excess] = SplitExp(x);
  return power * excess + (power - 1.f);
}

// Floats end less than a factor of e^2 above the range, so there it is exp(x - 2) times that.
template <class V, class Function>
V AboveRangeToo(V x, Function within_range) {
  const V near = within_range(AtMost(AtLeast(x > kExpRange ? x - 2.f : x, -kExpRange), kExpRange));
  return x > kExpRange ? near * 7.3890561f : near;
}

// Gives 0 below the range.
template <class V>
V Exp(V x) {
  const V value = AboveRangeToo(x, [](V near) {
    const auto [power, excess] = SplitExp(near);
    return power * excess + power;
  });
  return x < -kExpRange ? V{} : value;
}

template <class V>
V Expm1(V x) {
  return AboveRangeToo(x, ExpMinusOne<V>);
}

// Denormal numbers must count as 0, as they do while a planned step runs.
template <class V>
V Log(V x) {
  // x = 2^n m, with m between the roots of 1/2 and of 2.
  constexpr uint32_t kOne = 0x3f800000, kRootOfHalf = 0x3f3504f3;
  const Bits<V> shifted = __builtin_bit_cast(Bits<V>, x) + (kOne - kRootOfHalf);
  const V m = __builtin_bit_cast(V, (shifted & 0x7fffff) + kRootOfHalf);
  const V n = __builtin_bit_cast(V, shifted >> 23 | 0x4b000000) - (0x1p23f + 127);
  // log m = 2 atanh s, whose series converges fast for |s| < 0.18.
  const V s = (m - 1.f) / (m + 1.f), s2 = s * s;
  const V tail = s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9))));
  const V value = n * 0.69314718f + (s * tail + (s + s));
  const V beyond = x < 0.f ? Broadcast<V>(__builtin_nanf("")) : Broadcast<V>(-__builtin_inff());
  return x <= 0.f ? beyond : x < __builtin_inff() ? value : x;
}

template <class V>
V Log1p(V x) {
  // The quotient makes up for what the sum rounded away.
  const V sum = 1.f + x, kept = sum - 1.f;
  return kept == 0.f ? x : Log(sum) * (kept == x ? Broadcast<V>(1) : x / kept);
}

template <class V>
V Sqrt(V x) {
  if constexpr (__is_same(V, double)) {
    return __builtin_sqrt(x);
  } else if constexpr (kLanesOf<V> == 1) {
    return __builtin_sqrtf(x);
  } else {
    V root;
    for (size_t i = 0; i < kLanesOf<V>; ++i) root[i] = __builtin_sqrtf(x[i]);
    return root;
  }
}

// Within 5e-7: formula 7.1.26 of Abramowitz and Stegun, and Taylor's series where that cancels.
template <class V>
V Erf(V x) {
  const Bits<V> bits = __builtin_bit_cast(Bits<V>, x), sign = bits & 0x80000000;
  const V size = AtMost(__builtin_bit_cast(V, bits ^ sign), 9), square = size * size;
  const V t = 1.f / (1.f + 0.3275911f * size);
  const V factor =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const auto [power, excess] = SplitExp(-square);
  const V near = size * (1.12837917f + square * (-0.37612639f + square * 0.11283792f));
  const V value = size < 0.125f ? near : 1.f - factor * (power * excess + power);
  return __builtin_bit_cast(V, __builtin_bit_cast(Bits<V>, value) | sign);
}

// The ratio of polynomials with the least relative error up to 9, where tanh rounds to 1. Beyond,
// it passes 1. It takes two thirds of the operations that the way through exp does.
template <class V>
V Tanh(V x) {
  x = AtMost(AtLeast(x, -12), 12);
  const V s = x * x;
  const V above =
      1.f + s * (0.133839804f + s * (3.49899624e-3f + s * (2.06612653e-5f + s * 1.34198259e-8f)));
  const V below =
      1.f + s * (0.467173019f + s * (2.5890207e-2f + s * (3.29103864e-4f + s * 7.80473098e-7f)));
  return AtMost(AtLeast(x * above / below, -1), 1);
}

template <class V>
V Elu(V x) {
  return x < 0.f ? ExpMinusOne(AtLeast(x, -kExpRange)) : x;
}

// Each takes a gradient back through an activation, given that activation's result.

template <class V>
V TanhBackward(V gradient, V result) {
  return gradient * (1.f - result * result);
}

template <class V>
V ReluBackward(V gradient, V result) {
  return result <= 0.f ? V{} : gradient;
}

template <class V>
V EluBackward(V gradient, V result) {
  return result <= 0.f ? gradient * (result + 1.f) : gradient;
}

}  // namespace
}  // namespace fastrl
