#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "replay/layout.h"
#include "replay/transition_ring.h"

namespace fastrl::replay {

// Tells a copy of a ring, on a GPU, what it is missing. Links, windows and the sharing of frames
// are thus worked out once, by the ring, and each frame is sent once.
//
// The copy is a list of tables: kRowTable, then the frames of each depth. One more table, whose
// items are empty, lists the ids that were filled or became drawable. Not thread-safe.
class Mirror {
 public:
  struct Table {
    size_t item_bytes;
    size_t depth;  // Items in an observation, or 0 for the rows.
    size_t used;   // No index has reached this.
  };

  struct Packet {
    std::vector<Section> sections;
    size_t next;  // The `first` of the packet that must follow, or 0.
  };

  explicit Mirror(uint32_t num_envs) : last_(num_envs, kNoSlot) {}

  static std::vector<Table> TablesOf(const TransitionRing& ring);
  // In the order of Columns.
  static std::vector<FieldPlace> PlacesOf(const TransitionRing& ring);

  // Queues what the ring has changed since the last call, which must precede its ForgetChanges.
  // O(changes).
  void Note(const TransitionRing& ring);

  // Fills `packet` with the queued items from number `first` on, as they are now. They stay queued
  // until Forget, so a transfer that was interrupted can start again.
  Packet Pack(const TransitionRing& ring, size_t first, std::span<std::byte> packet) const;
  void Forget();

 private:
  void NoteNewFrames(const TransitionRing& ring, std::span<const int64_t> new_slots);

  int64_t noted_ = 0;                           // The ring's added() at the last Note.
  std::vector<Slot> last_;                      // Per environment: its newest row at that time.
  std::vector<std::vector<int64_t>> queued_;    // Per table: indices.
  std::vector<std::vector<uint32_t>> holders_;  // Per frame: scratch that is zero between calls.
};

}  // namespace fastrl::replay
