#include "stats/moments.h"

#include <algorithm>
#include <vector>

namespace fastrl {

void UpdateMoments(const Moments& moments, const NumericMatrix& values, const uint8_t* valid) {
  const size_t rows = values.rows, columns = values.columns;
  const auto count = static_cast<double>(valid ? rows - std::count(valid, valid + rows, 0) : rows);
  if (count == 0 || columns == 0) return;

  // Two passes, because E[x²] - E[x]² cancels when the mean dwarfs the spread.
  std::vector<double> scratch(2 * columns);
  double* __restrict mean = scratch.data();
  double* __restrict squares = mean + columns;
  values.Visit([&](const auto* data) {
    for (size_t row = 0; row < rows; ++row) {
      if (valid && !valid[row]) continue;
      for (size_t i = 0; i < columns; ++i) mean[i] += static_cast<double>(data[row * columns + i]);
    }
    for (size_t i = 0; i < columns; ++i) mean[i] /= count;
    for (size_t row = 0; row < rows; ++row) {
      if (valid && !valid[row]) continue;
      for (size_t i = 0; i < columns; ++i) {
        const double deviation = static_cast<double>(data[row * columns + i]) - mean[i];
        squares[i] += deviation * deviation;
      }
    }
  });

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

}  // namespace fastrl
