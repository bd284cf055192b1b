#include "replay/window_gather.h"

#include "replay/bytes.h"

namespace fastrl::replay {

void WindowGather::Gather(const TransitionRing& ring, std::span<const Slot> starts,
                          const Samples& out, size_t first_row) {
  const size_t count = starts.size();
  FollowWindows(ring, starts);
  for (size_t i = 0; i < count; ++i) {
    out.id[first_row + i] = ring.IdOf(starts[i]);
    const bool terminated = ring.row(ends_[i]).terminated;
    out.reward[first_row + i] = static_cast<float>(windows_[i].reward);
    out.discount[first_row + i] = terminated ? 0 : static_cast<float>(windows_[i].discount);
  }
  ring.CopyOut(ring.step_fields(), starts, out.columns.step, first_row);
  ring.CopyOut(ring.next_fields(), ends_, out.columns.next, first_row);

  observations_.resize(count);
  for (size_t i = 0; i < count; ++i) observations_[i] = ring.obs(starts[i]);
  ring.observations().Gather(observations_, out.columns.obs, first_row);
  for (size_t i = 0; i < count; ++i) observations_[i] = ring.next_obs(ends_[i]);
  ring.observations().Gather(observations_, out.columns.next_obs, first_row);
}

void WindowGather::FollowWindows(const TransitionRing& ring, std::span<const Slot> starts) {
  ends_.assign(starts.begin(), starts.end());
  windows_.resize(starts.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    if (i + kLookahead < starts.size())
      Prefetch(ring.bytes(starts[i + kLookahead]), ring.row_bytes());
    windows_[i] = {ring.row(starts[i]).reward, gamma_};
  }

  bool any_open = true;
  for (uint32_t step = 1; step < ring.n_step() && any_open; ++step) {
    for (const Slot end : ends_) {
      const Slot next = ring.row(end).next;
      if (next != kNoSlot) Prefetch(ring.bytes(next), ring.row_bytes());
    }
    any_open = false;
    for (size_t i = 0; i < ends_.size(); ++i) {
      const Slot next = ring.row(ends_[i]).next;
      if (next == kNoSlot) continue;
      any_open = true;
      ends_[i] = next;
      windows_[i].reward += windows_[i].discount * ring.row(next).reward;
      windows_[i].discount *= gamma_;
    }
  }
}

}  // namespace fastrl::replay
