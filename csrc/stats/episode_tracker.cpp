#include "stats/episode_tracker.h"

namespace fastrl {

EpisodeTracker::Counts EpisodeTracker::Record(const Step& step, uint8_t* valid) {
  const float* points = step.score ? step.score : step.reward;
  const uint8_t* game_over = step.game_over ? step.game_over : step.terminated;
  Counts counts;
  for (size_t i = 0; i < step.rows; ++i) {
    const size_t id = step.env_ids ? step.env_ids[i] : i;
    Env& env = envs_[id];
    const bool has_ended = step.terminated[i] || step.truncated[i];
    valid[i] = !std::exchange(env.resets_next, has_ended && !resets_at_once_);
    if (!valid[i]) {
      step.reward[i] = 0;
      continue;
    }
    ++counts.valid_rows;
    ++env.length;
    env.total += points[i];
    if (game_over[i] || step.truncated[i]) {
      finished_.push_back({id, std::exchange(env.total, 0), std::exchange(env.length, 0)});
      ++counts.finished_episodes;
    }
  }
  return counts;
}

}  // namespace fastrl
