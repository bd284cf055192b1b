#include "replay/episode_index.h"

#include <algorithm>

namespace fastrl::replay {

void EpisodeIndex::Append(Slot slot, uint32_t env_id, bool continues_episode) {
  if (slot >= places_.size()) places_.resize(slot + 1);
  if (places_[slot].env != kVacant) {
    Env& owner = envs_[places_[slot].env];
    owner.slots.pop_front();
    ++owner.first_position;
  }
  Env& env = envs_[env_id];
  if (!continues_episode) {
    const int64_t first_stored = std::max<int64_t>(env.episode_start - env.first_position, 0);
    for (auto step = env.slots.begin() + first_stored; step != env.slots.end(); ++step) {
      places_[*step].episode_end = env.end();
    }
    env.episode_start = env.end();
  }
  places_[slot] = {env_id, env.end(), env.episode_start, INT64_MAX};
  env.slots.push_back(slot);
}

EpisodeIndex::Episode EpisodeIndex::EpisodeOf(Slot slot) const {
  const Place& place = places_[slot];
  const Env& env = envs_[place.env];
  const int64_t start = std::max(place.episode_start, env.first_position);
  const int64_t end = std::min(place.episode_end, env.end());
  return {env.slots.begin() + (start - env.first_position), static_cast<uint32_t>(end - start),
          static_cast<uint32_t>(place.position - start)};
}

}  // namespace fastrl::replay
