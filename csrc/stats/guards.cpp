#include "stats/guards.h"

#include <bit>

namespace fastrl {
namespace {

// NaN and the infinities are the values whose exponent bits are all set.
bool IsNonFinite(Half x) { return (~x.bits & 0x7c00) == 0; }
bool IsNonFinite(float x) { return (~std::bit_cast<uint32_t>(x) & 0x7f800000) == 0; }
bool IsNonFinite(double x) {
  const auto high_word = static_cast<uint32_t>(std::bit_cast<uint64_t>(x) >> 32);
  return (~high_word & 0x7ff00000) == 0;
}

template <class Real>
int64_t FindNonFinite(const void* data, size_t size) {
  const auto* values = static_cast<const Real*>(data);
  // Nearly every batch is clean, and a loop without an early exit vectorises.
  uint32_t any = 0;
  for (size_t i = 0; i < size; ++i) any |= IsNonFinite(values[i]);
  if (!any) return kNotFound;
  for (size_t i = 0; i < size; ++i) {
    if (IsNonFinite(values[i])) return static_cast<int64_t>(i);
  }
  return kNotFound;
}

}  // namespace

int64_t FirstNonFinite(const NumericMatrix& values) {
  if (values.dtype == Dtype::kF16) return FindNonFinite<Half>(values.data, values.size());
  if (values.dtype == Dtype::kF32) return FindNonFinite<float>(values.data, values.size());
  if (values.dtype == Dtype::kF64) return FindNonFinite<double>(values.data, values.size());
  return kNotFound;
}

int64_t FirstOutOfRange(const NumericMatrix& values, const double* low, const double* high) {
  return values.Visit([&](const auto* data) {
    for (size_t start = 0; start < values.size(); start += values.columns) {
      for (size_t column = 0; column < values.columns; ++column) {
        const auto x = static_cast<double>(data[start + column]);
        if (!(low[column] <= x && x <= high[column])) return static_cast<int64_t>(start + column);
      }
    }
    return kNotFound;
  });
}

}  // namespace fastrl
