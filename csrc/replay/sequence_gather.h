#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "replay/layout.h"
#include "replay/transition_ring.h"

namespace fastrl::replay {

// Copies consecutive steps of episodes out of a ring, by the links between its rows.
//
// A link never leaves its episode or passes the write head, so neither does a sequence. One that
// ends early is padded with zeros, and with ids of -1. Holds only scratch memory. Not thread-safe.
class SequenceGather {
 public:
  explicit SequenceGather(double gamma) : gamma_(static_cast<float>(gamma)) {}

  // Fills sequence i of `out` from starts[i] on, with weights[i] in each real step. O(k length).
  void Gather(const TransitionRing& ring, std::span<const Slot> starts,
              std::span<const float> weights, const Sequences& out);

 private:
  void FollowLinks(const TransitionRing& ring, std::span<const Slot> starts, size_t length);
  void CopySteps(const TransitionRing& ring, std::span<const Slot> slots, float weight,
                 const Sequences& out, size_t first_row);

  float gamma_;
  std::vector<Slot> slots_;  // A stretch of `length` for each sequence.
  std::vector<size_t> lengths_;
  std::vector<const FrameId*> observations_;
};

}  // namespace fastrl::replay
