#include "replay/power.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace fastrl::replay {
namespace {

// Log2 and Exp2 have no branches and no tables, so a loop over them vectorizes.

constexpr int kMantissaBits = 23;

// For a normal x > 0: splits off the exponent, then sums the series of log((1 + s) / (1 - s)).
float Log2(float x) {
  constexpr int32_t kLowestMantissa = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  const int32_t exponent = (std::bit_cast<int32_t>(x) - kLowestMantissa) >> kMantissaBits;
  const float mantissa =
      std::bit_cast<float>(std::bit_cast<int32_t>(x) - (exponent << kMantissaBits));
  const float s = (mantissa - 1) / (mantissa + 1);
  const float series = 1 + s * s * (1.0f / 3 + s * s * (1.0f / 5 + s * s * (1.0f / 7)));
  return static_cast<float>(exponent) + 2 * std::numbers::log2e_v<float> * s * series;
}

// For |y| < 126: the nearest power of two, times the Taylor series of the rest.
float Exp2(float y) {
  const int32_t whole = static_cast<int32_t>(y + 128.5f) - 128;
  const float t = (y - static_cast<float>(whole)) * std::numbers::ln2_v<float>;
  const float tail = 1.0f / 6 + t * (1.0f / 24 + t * (1.0f / 120 + t * (1.0f / 720)));
  const float series = 1 + t * (1 + t * (0.5f + t * tail));
  return std::bit_cast<float>(std::bit_cast<int32_t>(series) + (whole << kMantissaBits));
}

}  // namespace

void RaiseToPower(std::span<float> values, float exponent) {
  if (exponent == 1) return;
  // The rounding error of the logarithm grows with its size, so extremes go the slow way.
  int extreme = exponent > 1;
  for (const float value : values) extreme |= (value < 0x1p-32f) | (value > 0x1p32f);
  if (extreme) {
    for (float& value : values) value = std::pow(value, exponent);
  } else {
    for (float& value : values) value = Exp2(exponent * Log2(value));
  }
}

}  // namespace fastrl::replay
