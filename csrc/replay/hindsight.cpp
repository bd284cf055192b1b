#include "replay/hindsight.h"

#include "replay/bytes.h"
#include "replay/errors.h"

namespace fastrl::replay {

Hindsight::Hindsight(HindsightConfig config, const Layout& layout, uint32_t num_envs)
    : config_(config), goal_(layout.obs.at(config.desired_key)), episodes_(num_envs) {
  if (layout.obs.at(config.achieved_key).frame_bytes != goal_.frame_bytes) {
    Refuse("the achieved and the desired goal differ in size");
  }
}

void Hindsight::Rebuild(const TransitionRing& ring) {
  std::vector<bool> continues_episode(ring.size());
  Slot slot = ring.oldest();
  for (uint32_t i = 0; i < ring.size(); ++i, slot = ring.After(slot)) {
    const Row& row = ring.row(slot);
    if (row.next != kNoSlot) continues_episode[row.next] = true;
    episodes_.Append(slot, row.env, continues_episode[slot]);
  }
}

Slot Hindsight::PickGoalStep(Slot slot, Random& random) const {
  const auto [steps, length, current] = episodes_.EpisodeOf(slot);
  if (config_.strategy == GoalStrategy::kFinal) return steps[length - 1];
  const uint32_t first = config_.strategy == GoalStrategy::kFuture ? current : 0;
  return steps[first + random.Below(length - first)];
}

void Hindsight::Relabel(const TransitionRing& ring, Random& random, std::span<const Slot> slots,
                        const Samples& out, size_t first_row, RelabelledSteps& relabelled) const {
  const size_t bytes = goal_.frame_bytes;
  // A step achieves the goal of the observation that it leads to.
  const auto achieved = [&](Slot slot) {
    return ring.observations().NewestFrame(ring.next_obs(slot), config_.achieved_key);
  };
  const auto append = [bytes](std::vector<std::byte>& goals, const std::byte* goal) {
    goals.insert(goals.end(), goal, goal + bytes);
  };

  for (size_t i = 0; i < slots.size(); ++i) {
    if (random.Fraction() >= config_.probability) continue;
    const size_t row = first_row + i;
    const std::byte* goal = achieved(PickGoalStep(slots[i], random));
    for (size_t frame = row * goal_.depth; frame < (row + 1) * goal_.depth; ++frame) {
      CopyBytes(out.columns.obs[config_.desired_key] + frame * bytes, goal, bytes);
      CopyBytes(out.columns.next_obs[config_.desired_key] + frame * bytes, goal, bytes);
    }
    Slot slot = slots[i];
    for (uint32_t step = 0; step < ring.n_step() && slot != kNoSlot; ++step) {
      relabelled.row.push_back(static_cast<int64_t>(row));
      relabelled.step.push_back(step);
      append(relabelled.achieved, achieved(slot));
      append(relabelled.desired, goal);
      append(relabelled.pursued,
             ring.observations().NewestFrame(ring.obs(slot), config_.desired_key));
      slot = ring.row(slot).next;
    }
  }
}

}  // namespace fastrl::replay
