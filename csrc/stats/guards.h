// Scans that find the first bad value in a batch. O(size), and safe from any thread.
#pragma once

#include <cstdint>

#include "stats/numeric.h"

namespace fastrl {

inline constexpr int64_t kNotFound = -1;

// The flat index of the first NaN or infinity.
int64_t FirstNonFinite(const NumericMatrix& values);

// The flat index of the first value that is NaN or outside its column's [low, high].
int64_t FirstOutOfRange(const NumericMatrix& values, const double* low, const double* high);

}  // namespace fastrl
