// Episode returns and lengths, and which rows of a step only reset their environment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace fastrl {

// Not thread-safe: the caller serialises access.
class EpisodeTracker {
 public:
  // `rows` entries in each array.
  struct Step {
    size_t rows;
    const int64_t* env_ids;  // Each below num_envs(). Null means that row i is environment i.
    float* reward;
    const uint8_t* terminated;
    const uint8_t* truncated;
    const float* score;        // Summed in place of the reward. May be null.
    const uint8_t* game_over;  // Ends an episode in place of `terminated`. May be null.
  };
  struct Counts {
    size_t valid_rows = 0;
    size_t finished_episodes = 0;
  };
  struct Episode {
    size_t env;
    double total;
    int64_t length;
  };

  // Unless they reset at once, environments spend the step after an episode on their reset.
  EpisodeTracker(size_t num_envs, bool resets_at_once)
      : envs_(num_envs), resets_at_once_(resets_at_once) {}

  size_t num_envs() const { return envs_.size(); }

  // Sets `valid` to whether each row is a transition, and zeroes the reward of the others. O(rows).
  Counts Record(const Step& step, uint8_t* valid);

  // The episodes that finished since the last call, oldest first.
  std::vector<Episode> PopFinished() { return std::exchange(finished_, {}); }

  // Forgets open episodes and pending resets. Finished episodes stay.
  void Restart() { envs_.assign(envs_.size(), {}); }

 private:
  struct Env {
    double total = 0;
    int64_t length = 0;
    bool resets_next = false;
  };

  std::vector<Env> envs_;
  bool resets_at_once_;
  std::vector<Episode> finished_;
};

}  // namespace fastrl
