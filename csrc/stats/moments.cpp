#include "stats/moments.h"

#include <algorithm>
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

}  // namespace fastrl
