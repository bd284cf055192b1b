#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "replay/layout.h"
#include "replay/observation_store.h"
#include "replay/pages.h"
#include "replay/stream.h"

namespace fastrl::replay {

// The newest transitions of all environments, in order of arrival.
//
// Each row links to the next step of its episode. Links point only to newer rows, which are
// overwritten later, so none ever dangles. Not thread-safe.
class TransitionRing {
 public:
  // Where one field lies within a row.
  struct Extent {
    size_t offset;
    size_t bytes;
  };

  // Only an episode's first step, and each that lies a multiple of `start_every` on, is drawable.
  TransitionRing(const Layout& layout, uint32_t capacity, uint32_t num_envs, uint32_t n_step,
                 uint32_t start_every);

  uint32_t size() const { return added_ < capacity_ ? added_ : capacity_; }
  uint32_t num_drawable() const { return size() - num_pending_ - num_between_starts_; }
  uint32_t n_step() const { return n_step_; }
  bool full() const { return added_ >= capacity_; }
  Slot oldest() const { return full() ? head_ : 0; }
  Slot After(Slot slot) const { return slot + 1 == capacity_ ? 0 : slot + 1; }
  size_t row_bytes() const { return row_bytes_; }
  size_t touched_bytes() const { return size() * row_bytes_ + observations_.touched_bytes(); }

  // A transition's id is the number that were added before it.
  int64_t added() const { return added_; }
  int64_t IdOf(Slot slot) const { return added_ - head_ + slot - (slot < head_ ? 0 : capacity_); }
  // For 0 <= id < added(). kNoSlot if it has been overwritten.
  Slot SlotOf(int64_t id) const {
    if (added_ - id > capacity_) return kNoSlot;
    const int64_t slot = head_ - (added_ - id);
    return static_cast<Slot>(slot < 0 ? slot + capacity_ : slot);
  }

  const Row& row(Slot slot) const { return *reinterpret_cast<const Row*>(bytes(slot)); }
  const std::byte* bytes(Slot slot) const { return rows_.data() + slot * row_bytes_; }
  const FrameId* obs(Slot slot) const { return frames(slot); }
  const FrameId* next_obs(Slot slot) const { return frames(slot) + observations_.width(); }
  const ObservationStore& observations() const { return observations_; }
  std::span<const Extent> step_fields() const { return step_fields_; }
  std::span<const Extent> next_fields() const { return next_fields_; }

  // Copies these fields of each slot to rows first_row, first_row + 1, ... of their columns.
  void CopyOut(std::span<const Extent> fields, std::span<const Slot> slots,
               std::byte* const* columns, size_t first_row) const;

  // After this, `count` calls of Append cannot run out of storage.
  void Reserve(size_t count) { observations_.Reserve(2 * count); }

  // What Append did.
  struct Appended {
    Slot slot;
    bool repeats_observation;  // Its obs is the environment's previous next_obs.
    bool continues_episode;
  };

  // Stores row i of `steps` over the oldest transition. O(1), amortised over an episode.
  Appended Append(const Steps& steps, size_t i, uint32_t env);

  // Whether the environment's previous next_obs is stored, and differs from the obs of row i.
  bool Jumps(const Steps& steps, size_t i, uint32_t env) const {
    const Slot last = envs_[env].last;
    return last != kNoSlot && !observations_.Equals(next_obs(last), {steps.columns.obs, i});
  }

  // Ends the environment's open episode, if it has one, as a time limit would.
  void CloseEpisode(uint32_t env);

  // The slots that were filled or became drawable since ForgetChanges.
  std::span<const Slot> changes() const { return changes_; }
  void ForgetChanges() { changes_.clear(); }

  void Save(const Writer& write) const;
  void Load(const Reader& read);  // Into an empty ring, which must be discarded if this throws.

 private:
  // The pending rows of an environment are its newest, so they form a chain that ends at `last`.
  struct Env {
    Slot last = kNoSlot;
    Slot first_pending = kNoSlot;
    uint32_t num_pending = 0;
    uint32_t since_start = 0;  // Of `last`.
  };

  Row& mutable_row(Slot slot) { return *reinterpret_cast<Row*>(rows_.data() + slot * row_bytes_); }
  FrameId* frames(Slot slot) const {
    return reinterpret_cast<FrameId*>(rows_.data() + slot * row_bytes_ + sizeof(Row));
  }

  bool IsOpen(const Env& env) const { return env.last != kNoSlot && !row(env.last).closes_episode; }
  void Evict(Slot slot);
  bool Link(Slot slot);
  void ReleasePending(Env& env, uint32_t keep);

  uint32_t capacity_;
  uint32_t n_step_;
  uint32_t start_every_;
  ObservationStore observations_;
  std::vector<Extent> step_fields_;
  std::vector<Extent> next_fields_;
  size_t row_bytes_;
  Pages rows_;
  std::vector<Env> envs_;
  std::vector<Slot> changes_;
  int64_t added_ = 0;
  Slot head_ = 0;
  uint32_t num_pending_ = 0;
  uint32_t num_between_starts_ = 0;  // That are not pending.
};

}  // namespace fastrl::replay
