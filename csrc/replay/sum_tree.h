#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "replay/layout.h"
#include "replay/pages.h"

namespace fastrl::replay {

// Non-negative leaves, searchable by their running sum.
//
// A node's eight children fill one cache line, and calls walk a whole batch one level at a time,
// so that its cache misses overlap. Sums are doubles: in floats, one leaf among millions is no
// larger than the rounding error of the root. Not thread-safe.
class SumTree {
 public:
  static constexpr double kLargestLeaf = 1e290;  // No number of these overflows the total.

  explicit SumTree(size_t capacity);  // All leaves start at zero.

  static bool IsValidLeaf(double value) { return value >= 0 && value <= kLargestLeaf; }

  size_t capacity() const { return capacity_; }
  double total() const { return levels_.back()[0]; }
  const double* leaves() const { return levels_.front().data(); }

  // Sets leaf slots[i] to values[i]; the last duplicate wins. O(k log capacity).
  // Parents are summed anew from their children, so rounding error cannot build up.
  // Slots must be below the capacity, and values valid.
  void Update(std::span<const Slot> slots, std::span<const double> values);

  // Sets slots[i] to the leaf in which the running sum passes masses[i] >= 0, using `masses` as
  // scratch. A mass beyond the total finds the last positive leaf, and none finds a leaf of zero.
  // The total must be positive. O(k log capacity).
  void Find(std::span<double> masses, std::span<Slot> slots) const;

 private:
  size_t capacity_;
  Pages nodes_;
  std::vector<std::span<double>> levels_;  // From the leaves to the root, each padded with zeros.
};

}  // namespace fastrl::replay
