#include "replay/sum_tree.h"

#include <algorithm>
#include <numeric>

#include "replay/bytes.h"

namespace fastrl::replay {
namespace {

constexpr int kFanoutBits = 3;
constexpr size_t kFanout = 1 << kFanoutBits;
constexpr size_t kWidestScan = 1024;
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

double SumOf(const double* children) {
  using Pair [[gnu::vector_size(16), gnu::may_alias]] = double;
  const auto* pairs = reinterpret_cast<const Pair*>(children);
  const Pair sum = (pairs[0] + pairs[1]) + (pairs[2] + pairs[3]);
  return sum[0] + sum[1];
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
    // Rounding carried the mass past the end. Left whole, it selects the last leaf below too.
    --passed;
    while (child[passed] == 0) --passed;
    return passed;
  }
  mass -= before[passed];
  return passed;
}

// Like Descend, for every mass at once and among up to kWidestScan nodes.
void Scan(std::span<const double> nodes, std::span<double> masses, std::span<Slot> found) {
  while (nodes.back() == 0) nodes = nodes.first(nodes.size() - 1);
  double before[kWidestScan];
  std::exclusive_scan(nodes.begin(), nodes.end(), before, 0.0);
  // Binary searches without branches, several at a time to hide the latency of each.
  constexpr size_t kSearches = 8;
  for (size_t first = 0; first < masses.size(); first += kSearches) {
    const size_t count = std::min(kSearches, masses.size() - first);
    double mass[kSearches] = {};
    size_t node[kSearches] = {};
    std::copy_n(&masses[first], count, mass);
    for (size_t left = nodes.size(); left > 1; left -= left / 2) {
      for (size_t i = 0; i < kSearches; ++i) {
        const size_t middle = node[i] + left / 2;
        node[i] = before[middle] <= mass[i] ? middle : node[i];
      }
    }
    for (size_t i = 0; i < count; ++i) {
      found[first + i] = static_cast<Slot>(node[i]);
      masses[first + i] -= before[node[i]];
    }
  }
}

}  // namespace

SumTree::SumTree(size_t capacity)
    : capacity_(capacity), nodes_(NodeCount(capacity) * sizeof(double)) {
  auto* level = reinterpret_cast<double*>(nodes_.data());
  for (const size_t size : LevelSizes(capacity)) {
    levels_.emplace_back(level, size);
    level += size;
  }
}

void SumTree::Update(std::span<const Slot> slots, std::span<const double> values) {
  if (slots.empty()) return;
  Slot lowest = kNoSlot, highest = 0;
  for (size_t i = 0; i < slots.size(); ++i) {
    levels_[0][slots[i]] = values[i];
    lowest = std::min(lowest, slots[i]);
    highest = std::max(highest, slots[i]);
  }
  for (size_t level = 1; level < levels_.size(); ++level) {
    const size_t shift = level * kFanoutBits;
    const auto resum = [children = levels_[level - 1].data(), parents = levels_[level].data()](
                           size_t parent) { parents[parent] = SumOf(children + parent * kFanout); };
    // Neighbouring slots, and any slots near the root, have fewer parents than their number.
    const size_t first = size_t{lowest} >> shift, last = size_t{highest} >> shift;
    if (last - first < slots.size()) {
      for (size_t parent = first; parent <= last; ++parent) resum(parent);
    } else {
      for (const size_t slot : slots) resum(slot >> shift);
    }
  }
}

void SumTree::Find(std::span<double> masses, std::span<Slot> slots) const {
  // One running sum over a level that is no wider than the batch replaces all the levels above.
  size_t level = 0;
  while (levels_[level].size() > std::clamp(slots.size(), kFanout, kWidestScan)) ++level;
  Scan(levels_[level], masses, slots);

  while (level-- > 0) {
    const double* children = levels_[level].data();
    const double* grandchildren = level ? levels_[level - 1].data() : nullptr;
    for (size_t i = 0; i < slots.size(); ++i) {
      const size_t first = slots[i] * kFanout;
      const size_t child = first + Descend(children + first, masses[i]);
      slots[i] = static_cast<Slot>(child);
      if (grandchildren) __builtin_prefetch(grandchildren + child * kFanout);
    }
  }
}

}  // namespace fastrl::replay
