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

// Gives 0 below the range and saturates above it.
template <class V>
V Exp(V x) {
  const auto [power, excess] = SplitExp(AtMost(AtLeast(x, -kExpRange), kExpRange));
  return x < -kExpRange ? V{} : power * excess + power;
}

// Needs |x| <= kExpRange.
template <class V>
V ExpMinusOne(V x) {
  const auto [power, excess] = SplitExp(x);
  return power * excess + (power - 1.f);
}

template <class V>
V Tanh(V x) {
  // From 10 on, tanh rounds to 1. Clamping the magnitude takes one comparison instead of two.
  const Bits<V> bits = __builtin_bit_cast(Bits<V>, x), sign = bits & 0x80000000;
  const V grown = ExpMinusOne(2.f * AtMost(__builtin_bit_cast(V, bits ^ sign), 10));
  return __builtin_bit_cast(V, __builtin_bit_cast(Bits<V>, grown / (grown + 2.f)) | sign);
}

template <class V>
V Elu(V x) {
  return x < 0.f ? ExpMinusOne(AtLeast(x, -kExpRange)) : x;
}

}  // namespace
}  // namespace fastrl
