#include "replay/sum_tree.h"

#include <algorithm>
#include <numeric>

#include "replay/bytes.h"

namespace fastrl::replay {
namespace {

constexpr int kFanoutBits = 3;
constexpr size_t kFanout = 1 << kFanoutBits;
static_assert(kFanout * sizeof(double) == kCacheLine);

// The padded number of nodes in each level, from the leaves to the root.
std::vector<size_t> LevelSizes(size_t nodes) {
  std::vector<size_t> sizes;
  do {
    nodes = (nodes + kFanout - 1) / kFanout;
    sizes.push_back(nodes * kFanout);
  } while (nodes > 1);
  sizes.push_back(1);
  return sizes;
}

size_t NodeCount(size_t capacity) {
  const auto sizes = LevelSizes(capacity);
  return std::reduce(sizes.begin(), sizes.end());
}

double SumOf(const double* child) {
  return ((child[0] + child[2]) + (child[4] + child[6])) +
         ((child[1] + child[3]) + (child[5] + child[7]));
}

// The child in which `mass` falls, which becomes the mass left over within that child. Counts
// rather than branches, because the outcome is random.
size_t Descend(const double* child, double& mass) {
  double before[kFanout];
  double sum = 0;
  size_t passed = 0;
  for (size_t i = 0; i < kFanout; ++i) {
    before[i] = sum;
    sum += child[i];
    passed += sum <= mass;
  }
  if (passed == kFanout) [[unlikely]] {
    // Rounding carried the mass past the end. Keeping it whole selects the last leaf below too.
    do --passed;
    while (child[passed] == 0);
    return passed;
  }
  mass -= before[passed];
  return passed;
}

}  // namespace

SumTree::SumTree(size_t capacity)
    : capacity_(capacity), nodes_(NodeCount(capacity) * sizeof(double)) {
  auto* level = reinterpret_cast<double*>(nodes_.data());
  for (const size_t size : LevelSizes(capacity)) {
    levels_.push_back(level);
    level += size;
  }
}

void SumTree::Update(std::span<const Slot> slots, std::span<const double> values) {
  for (size_t i = 0; i < slots.size(); ++i) levels_[0][slots[i]] = values[i];
  for (size_t level = 1; level < levels_.size(); ++level) {
    const double* children = levels_[level - 1];
    double* parents = levels_[level];
    for (const size_t slot : slots) {
      const size_t parent = slot >> (level * kFanoutBits);
      parents[parent] = SumOf(children + parent * kFanout);
    }
  }
}

void SumTree::Find(std::span<double> masses, std::span<Slot> slots) const {
  std::ranges::fill(slots, 0);
  for (size_t level = levels_.size() - 1; level-- > 0;) {
    const double* children = levels_[level];
    const double* grandchildren = level ? levels_[level - 1] : nullptr;
    for (size_t i = 0; i < slots.size(); ++i) {
      const size_t first = slots[i] * kFanout;
      const size_t child = first + Descend(children + first, masses[i]);
      slots[i] = static_cast<Slot>(child);
      if (grandchildren) __builtin_prefetch(grandchildren + child * kFanout);
    }
  }
}

}  // namespace fastrl::replay
