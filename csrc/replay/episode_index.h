#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "replay/layout.h"

namespace fastrl::replay {

// Finds any other step of a transition's episode in constant time, however the environments'
// steps interleave in the ring and wherever it wraps. Not thread-safe.
class EpisodeIndex {
 public:
  // The stored steps of one episode, oldest first. Valid until the index changes.
  struct Episode {
    std::deque<Slot>::const_iterator steps;
    uint32_t length;
    uint32_t current;  // Which of them was asked about.
  };

  explicit EpisodeIndex(uint32_t num_envs) : envs_(num_envs) {}

  size_t touched_bytes() const { return places_.size() * (sizeof(Place) + sizeof(Slot)); }

  // Records the ring's newest step, and forgets the one that `slot` held. Slots must arrive in the
  // ring's order. O(1), amortised over an episode.
  void Append(Slot slot, uint32_t env, bool continues_episode);

  Episode EpisodeOf(Slot slot) const;

 private:
  // Positions count an environment's steps from its first.
  struct Place {
    uint32_t env = kVacant;
    int64_t position;
    int64_t episode_start;
    int64_t episode_end;  // Filled in once the environment starts another episode.
  };

  struct Env {
    std::deque<Slot> slots;
    int64_t first_position = 0;  // That of slots.front().
    int64_t episode_start = 0;

    int64_t end() const { return first_position + static_cast<int64_t>(slots.size()); }
  };

  static constexpr uint32_t kVacant = UINT32_MAX;

  std::vector<Env> envs_;
  std::deque<Place> places_;  // By slot. A deque grows without a second copy.
};

}  // namespace fastrl::replay
