// What a transition consists of, and the arrays in which transitions arrive and leave.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fastrl::replay {

// A position in the ring of transitions.
using Slot = uint32_t;
inline constexpr Slot kNoSlot = UINT32_MAX;

// The start of a stored transition. The frame ids of obs and next_obs follow, then the bytes of
// the other fields. Files hold rows as they are, so this layout is part of the format.
struct Row {
  Slot next;  // The same episode's following step, or kNoSlot.
  uint32_t env;
  float reward;
  uint8_t terminated;
  uint8_t closes_episode;  // By termination, a time limit or a cut.
  uint8_t pending;         // Its n-step window still waits for steps.
  uint8_t between_starts;  // It is never drawn, and only follows others in a sequence.

  bool is_drawable() const { return !pending && !between_starts; }
};
static_assert(sizeof(Row) == 16);

// One key of an observation: `depth` frames, oldest first. A key that is no stack has depth 1.
struct ObservationKey {
  size_t frame_bytes;
  uint32_t depth;
};

// To the native code a field is only a number of bytes.
struct Layout {
  std::vector<ObservationKey> obs;
  std::vector<size_t> step_bytes;  // The action and the extras.
  std::vector<size_t> next_bytes;  // The extras that belong to the next observation.
};

// One contiguous array per field of a Layout, with a row per transition.
template <typename Byte>
struct Columns {
  Byte* const* obs;
  Byte* const* next_obs;
  Byte* const* step;
  Byte* const* next;
};

// Environment steps to add. Flags are bytes, of which any but zero is true.
struct Steps {
  size_t count;
  const int64_t* env;  // Null if row i belongs to environment i.
  Columns<const std::byte> columns;
  const float* reward;
  const uint8_t* terminated;
  const uint8_t* truncated;
  const uint8_t* valid;  // Null if all are.
};

// Room for `batches` batches of `batch_size` rows, end to end. It is written and never read.
struct Samples {
  size_t batches;
  size_t batch_size;
  Columns<std::byte> columns;
  float* reward;
  float* discount;
  float* weight;
  int64_t* id;
};

// Room for sequences, end to end. In `steps`, each batch is one sequence.
struct Sequences {
  Samples steps;
  uint8_t* terminated;
  uint8_t* truncated;
  uint8_t* mask;
};

// The rest is what a Mirror and the device that it feeds agree on.
inline constexpr size_t kRowTable = 0;

// Where the bytes of one array of a batch are stored.
struct FieldPlace {
  size_t table;  // That of its frames, or kRowTable if it lies within the row.
  bool from_window_end;
  size_t frame_ids_offset;  // Within the row.
  size_t depth;
  size_t offset;  // Within each frame, or within the row.
  size_t bytes;
};

// The part of a packet that is for one table: `count` int64 indices, and as many items.
struct Section {
  size_t table;
  size_t count;
  size_t indices_offset;
  size_t items_offset;
};

}  // namespace fastrl::replay
