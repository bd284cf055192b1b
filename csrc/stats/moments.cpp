#include "stats/moments.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd/dispatch.h"

namespace fastrl {

constexpr size_t kMergedRows = 64;  // Converted at a time, so that both passes read from the cache.

void UpdateMoments(const Moments& moments, const NumericMatrix& values, const uint8_t* valid) {
  const size_t rows = values.rows, columns = values.columns;
  if (columns == 0) return;
  std::vector<double> scratch((2 + std::min(rows, kMergedRows)) * columns);
  double* block = scratch.data() + 2 * columns;

  for (size_t first = 0; first < rows; first += kMergedRows) {
    size_t kept = 0;
    values.Visit([&](const auto* data) {
      for (size_t row = first; row < std::min(rows, first + kMergedRows); ++row) {
        if (!valid || valid[row])
          std::copy_n(data + row * columns, columns, block + kept++ * columns);
      }
    });
    if (kept) ActiveVariant().merge_moments(moments, block, kept, columns, scratch.data());
  }
}

void FollowMoments(const Moments& moments, size_t columns, double eps, float* mean, float* scale) {
  if (columns == 0 || !(moments.count[0] > 1)) return;
  for (size_t column = 0; column < columns; ++column) {
    mean[column] = static_cast<float>(moments.mean[column]);
    scale[column] = static_cast<float>(1 / std::sqrt(moments.variance[column] + eps));
  }
}

}  // namespace fastrl
