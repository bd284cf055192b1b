#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "replay/frame_pool.h"
#include "replay/layout.h"
#include "replay/stream.h"

namespace fastrl::replay {

// Observations with each frame stored once.
//
// A stored observation is width() frame ids, which the caller keeps. Frames are shared only after
// their bytes have compared equal, so sharing never changes a value. Keys of equal depth lie side
// by side in one frame. Not thread-safe.
class ObservationStore {
 public:
  // An observation that is to be stored: one row of one array per key.
  struct Source {
    const std::byte* const* columns;
    size_t row;
  };

  struct Part {
    size_t key;
    size_t offset;  // Within a frame.
    size_t bytes;
  };

  // The keys of one depth.
  struct Stack {
    size_t depth;
    size_t first_id;  // Where its frame ids start within a stored observation.
    std::vector<Part> parts;
    FramePool pool;

    const std::byte* Locate(Source source, const Part& part, size_t position) const {
      return source.columns[part.key] + (source.row * depth + position) * part.bytes;
    }
    bool Holds(FrameId frame, Source source, size_t position) const;
    FrameId Insert(Source source, size_t position);
  };

  // At most `max_observations` will be held at once.
  ObservationStore(std::span<const ObservationKey> keys, size_t max_observations);

  size_t width() const { return width_; }
  std::span<const Stack> stacks() const { return stacks_; }
  size_t touched_bytes() const;

  // After this, storing `count` observations cannot fail.
  void Reserve(size_t count);

  bool Equals(const FrameId* stored, Source source) const;

  // Stores `source`, sharing what it has in common with `previous` (which may be null) moved on
  // by a frame, and any frame that repeats the one before it, as at the start of an episode.
  void Store(Source source, const FrameId* previous, FrameId* stored);
  void Share(const FrameId* original, FrameId* stored);
  void Release(const FrameId* stored);

  // Copies observation i to row first_row + i of each key's column.
  void Gather(std::span<const FrameId* const> stored, std::byte* const* columns,
              size_t first_row) const;
  // Fills these rows of each key's column with zeros.
  void Blank(std::byte* const* columns, size_t first_row, size_t rows) const;
  const std::byte* NewestFrame(const FrameId* stored, size_t key) const;

  // To load: Load, Reclaim each observation, then FreeUnclaimed.
  void Save(const Writer& write) const;
  void Load(const Reader& read);
  void Reclaim(const FrameId* stored);
  void FreeUnclaimed();

 private:
  std::vector<Stack> stacks_;
  size_t width_ = 0;
};

}  // namespace fastrl::replay
