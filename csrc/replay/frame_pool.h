#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "replay/pages.h"
#include "replay/stream.h"

namespace fastrl::replay {

using FrameId = uint32_t;

// Equally sized frames that live as long as a transition refers to them.
//
// How many are needed depends on how much the observations overlap, so the pool grows, a chunk at
// a time and without moving anything. Freed frames are reused before new memory is touched.
// Not thread-safe.
class FramePool {
 public:
  // No more than `max_frames` < 2^32 will be alive at once.
  FramePool(size_t frame_bytes, size_t max_frames);

  size_t frame_bytes() const { return frame_bytes_; }
  size_t size() const { return holders_.size(); }  // Free frames included.
  uint32_t holders(FrameId frame) const { return holders_[frame]; }
  size_t touched_bytes() const { return holders_.size() * (frame_bytes_ + sizeof(uint32_t)); }

  std::byte* data(FrameId frame) const {
    const size_t within_chunk = frame & ((size_t{1} << chunk_bits_) - 1);
    return chunks_[frame >> chunk_bits_].data() + within_chunk * frame_bytes_;
  }

  // After this, `count` calls of Allocate cannot fail.
  void Reserve(size_t count);

  // A frame with one holder and arbitrary contents.
  FrameId Allocate() {
    if (free_.empty()) {
      holders_.push_back(1);
      return static_cast<FrameId>(holders_.size() - 1);
    }
    const FrameId frame = free_.back();
    free_.pop_back();
    return Share(frame);
  }

  FrameId Share(FrameId frame) {
    ++holders_[frame];
    return frame;
  }

  void Release(FrameId frame) {
    if (--holders_[frame] == 0) free_.push_back(frame);
  }

  // Files hold the contents only. To load: Load, Reclaim each reference, then FreeUnclaimed.
  void Save(const Writer& write) const;
  void Load(const Reader& read);
  void Reclaim(FrameId frame);
  void FreeUnclaimed();

 private:
  size_t chunk_frames() const { return size_t{1} << chunk_bits_; }

  size_t frame_bytes_;
  size_t max_frames_;
  int chunk_bits_;
  std::vector<Pages> chunks_;
  std::vector<uint32_t> holders_;  // One count for each frame that has ever been allocated.
  std::vector<FrameId> free_;
};

}  // namespace fastrl::replay
