// Running mean and variance of each column of a stream of rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "stats/numeric.h"

namespace fastrl {

// One entry per column in each array. The variance is that of the population.
struct Moments {
  double* count;
  double* mean;
  double* variance;
};

// Merges the rows of `values` whose `valid` byte is set, or all of them when `valid` is null.
// O(size). The caller serialises access to `moments`.
void UpdateMoments(const Moments& moments, const NumericMatrix& values, const uint8_t* valid);

// Writes what standardises each column: its mean, and 1 / sqrt(variance + eps). It leaves both as
// they are until there are two rows.
void FollowMoments(const Moments& moments, size_t columns, double eps, float* mean, float* scale);

}  // namespace fastrl
