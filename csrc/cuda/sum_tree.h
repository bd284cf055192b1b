// The device's sum tree. As on the host, sums are doubles and are always made anew from children.
#pragma once

#include "cuda/ring.h"
#include "cuda/thread.h"

namespace fastrl::cuda {

// Each level costs a launch to update, so nodes are wide and the root is not stored: a million
// leaves have three levels above them.
struct SumTree {
  static constexpr int kFanoutBits = 5;
  static constexpr size_t kFanout = size_t{1} << kFanoutBits;
  static constexpr int kMostLevels = 7;  // For 2^31 leaves.

  double* nodes;                  // Null in a buffer without priorities.
  size_t start[kMostLevels + 1];  // Where each level starts, from the leaves up, and the end.
  int levels;                     // Each is padded with zeros. The last has kFanout nodes.

  static SumTree Over(double* nodes, size_t leaves) {
    SumTree tree{nodes, {}, 0};
    size_t groups = leaves;
    do {
      groups = (groups + kFanout - 1) / kFanout;
      tree.start[tree.levels + 1] = tree.start[tree.levels] + groups * kFanout;
      ++tree.levels;
    } while (groups > 1);
    return tree;
  }

  FASTRL_HOST_DEVICE double& leaf(Slot slot) const { return nodes[slot]; }

  FASTRL_HOST_DEVICE double SumOfGroup(int level, size_t group) const {
    const double* children = nodes + start[level] + group * kFanout;
    double sum = 0;
    FASTRL_UNROLL
    for (size_t i = 0; i < kFanout; ++i) sum += children[i];
    return sum;
  }

  FASTRL_HOST_DEVICE double Total() const { return SumOfGroup(levels - 1, 0); }

  // The leaf in which the running sum passes `mass` >= 0. A mass beyond the total finds the last
  // positive leaf, and none finds a leaf of zero. The total must be positive.
  FASTRL_HOST_DEVICE Slot Find(double mass) const {
    size_t node = 0;
    for (int level = levels - 1; level >= 0; --level) {
      const double* children = nodes + start[level] + node * kFanout;
      double sum = 0, before = 0;
      size_t chosen = 0;
      FASTRL_UNROLL
      for (size_t i = 0; i < kFanout; ++i) {
        const double child = children[i];
        if (child > 0 && sum <= mass) {
          chosen = i;
          before = sum;
        }
        sum += child;
      }
      mass -= before;
      node = node * kFanout + chosen;
    }
    return static_cast<Slot>(node);
  }
};

// Sums the ancestor at `level` >= 1 of each id. Threads that share one write the same value.
struct SumAncestors {
  Ring ring;
  SumTree tree;
  int level;
  const int64_t* ids;
  size_t count;

  FASTRL_HOST_DEVICE size_t threads() const { return count; }

  FASTRL_HOST_DEVICE void operator()(size_t i) const {
    const Slot slot = ring.SlotOf(ids[i]);
    if (slot == kNoSlot) return;
    const size_t node = size_t{slot} >> (level * SumTree::kFanoutBits);
    tree.nodes[tree.start[level] + node] = tree.SumOfGroup(level - 1, node);
  }
};

// Sums every node of `level` >= 1.
struct SumLevel {
  SumTree tree;
  int level;

  FASTRL_HOST_DEVICE size_t threads() const {
    return (tree.start[level] - tree.start[level - 1]) / SumTree::kFanout;
  }

  FASTRL_HOST_DEVICE void operator()(size_t node) const {
    tree.nodes[tree.start[level] + node] = tree.SumOfGroup(level - 1, node);
  }
};

}  // namespace fastrl::cuda
