#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "replay/episode_index.h"
#include "replay/layout.h"
#include "replay/random.h"
#include "replay/transition_ring.h"

namespace fastrl::replay {

enum class GoalStrategy { kFuture, kFinal, kEpisode };

struct HindsightConfig {
  size_t achieved_key;  // Indices into Layout::obs.
  size_t desired_key;
  GoalStrategy strategy;
  double probability;
};

// Every step of every relabelled window, window after window: what the caller needs to work out
// the new rewards.
struct RelabelledSteps {
  std::vector<int64_t> row;         // The sample whose window it is in.
  std::vector<int64_t> step;        // Its place in that window, from 0.
  std::vector<std::byte> achieved;  // The goal it reached.
  std::vector<std::byte> desired;   // The new goal.
  std::vector<std::byte> pursued;   // The goal it had when it was taken.
};

// Hindsight experience replay (Andrychowicz et al. 2017) over one ring. Not thread-safe.
class Hindsight {
 public:
  Hindsight(HindsightConfig config, const Layout& layout, uint32_t num_envs);

  EpisodeIndex& episodes() { return episodes_; }
  const EpisodeIndex& episodes() const { return episodes_; }

  // Indexes the episodes of a ring that has just been loaded.
  void Rebuild(const TransitionRing& ring);

  // Replaces the desired goal of some gathered samples, in obs and next_obs, by one that their
  // episode achieved, and appends their windows to `relabelled`. O(k n_step).
  void Relabel(const TransitionRing& ring, Random& random, std::span<const Slot> slots,
               const Samples& out, size_t first_row, RelabelledSteps& relabelled) const;

 private:
  Slot PickGoalStep(Slot slot, Random& random) const;

  HindsightConfig config_;
  ObservationKey goal_;
  EpisodeIndex episodes_;
};

}  // namespace fastrl::replay
