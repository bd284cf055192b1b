// The running statistics' inner loops, built once per instruction set; see simd/variant.cpp.
#pragma once

#include "stats/moments.h"

namespace fastrl {
namespace {

// Merges `rows` > 0 rows of `values` into `moments`. `scratch` has room for two rows.
void MergeMoments(Moments moments, const double* __restrict values, size_t rows, size_t columns,
                  double* scratch) {
  double* __restrict mean = scratch;
  double* __restrict squares = scratch + columns;
  const auto count = static_cast<double>(rows);
  for (size_t i = 0; i < columns; ++i) mean[i] = squares[i] = 0;

  // Two passes, because E[x²] - E[x]² cancels when the mean dwarfs the spread.
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < columns; ++i) mean[i] += values[row * columns + i];
  }
  for (size_t i = 0; i < columns; ++i) mean[i] /= count;
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < columns; ++i) {
      const double deviation = values[row * columns + i] - mean[i];
      squares[i] += deviation * deviation;
    }
  }

  // The pooled variance is the mean of the two variances plus the variance of the two means.
  for (size_t i = 0; i < columns; ++i) {
    const double total = moments.count[i] + count;
    const double old_share = moments.count[i] / total, new_share = count / total;
    const double shift = mean[i] - moments.mean[i];
    moments.variance[i] =
        old_share * (moments.variance[i] + new_share * shift * shift) + squares[i] / total;
    moments.mean[i] += new_share * shift;
    moments.count[i] = total;
  }
}

}  // namespace
}  // namespace fastrl
