// Running mean and variance of each column of a stream of rows.
#pragma once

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

}  // namespace fastrl
