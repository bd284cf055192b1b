#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "replay/layout.h"
#include "replay/transition_ring.h"

namespace fastrl::replay {

// Copies drawn transitions out of a ring, each with its n-step window folded in.
//
// Every stage runs over the whole batch and prefetches for the next one, since a sample's time
// goes to cache misses. Holds only scratch memory. Not thread-safe.
class WindowGather {
 public:
  explicit WindowGather(double gamma) : gamma_(gamma) {}

  // Fills all but the weights of rows first_row, first_row + 1, ... of `out`. The slots must be
  // drawable. O(k n_step).
  void Gather(const TransitionRing& ring, std::span<const Slot> starts, const Samples& out,
              size_t first_row);

 private:
  struct Window {
    double reward;
    double discount;
  };

  void FollowWindows(const TransitionRing& ring, std::span<const Slot> starts);

  double gamma_;
  std::vector<Window> windows_;
  std::vector<Slot> ends_;
  std::vector<const FrameId*> observations_;
};

}  // namespace fastrl::replay
