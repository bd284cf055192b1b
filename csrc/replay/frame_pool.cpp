#include "replay/frame_pool.h"

#include <algorithm>
#include <bit>

namespace fastrl::replay {
namespace {

// Large enough that the table of chunks stays in cache.
constexpr size_t kChunkBytes = size_t{64} << 20;

int ChunkBits(size_t frame_bytes, size_t max_frames) {
  const size_t frames = std::min(kChunkBytes / std::max<size_t>(frame_bytes, 1), max_frames);
  return std::countr_zero(std::bit_ceil(frames));
}

}  // namespace

FramePool::FramePool(size_t frame_bytes, size_t max_frames)
    : frame_bytes_(frame_bytes),
      max_frames_(max_frames),
      chunk_bits_(ChunkBits(frame_bytes, max_frames)) {}

void FramePool::Reserve(size_t count) {
  const size_t frames = std::min(holders_.size() + count, max_frames_);
  while (chunks_.size() * chunk_frames() < frames) {
    chunks_.emplace_back(chunk_frames() * frame_bytes_);
  }
  if (frames > free_.capacity()) {
    const size_t room = std::min(2 * frames, max_frames_);
    holders_.reserve(room);
    free_.reserve(room);
  }
}

void FramePool::Save(const Writer& write) const {
  const uint64_t count = holders_.size();
  write(&count, sizeof count);
  for (size_t first = 0; first < count; first += chunk_frames()) {
    write(data(first), std::min<size_t>(chunk_frames(), count - first) * frame_bytes_);
  }
}

void FramePool::Load(const Reader& read) {
  uint64_t count;
  read(&count, sizeof count);
  RequireIntact(count <= max_frames_, "number of frames");
  // Memory is claimed as contents arrive, so that a false count costs nothing.
  for (size_t first = 0; first < count; first += chunk_frames()) {
    const size_t frames = std::min<size_t>(chunk_frames(), count - first);
    Reserve(frames);
    read(data(first), frames * frame_bytes_);
    holders_.resize(first + frames);
  }
}

void FramePool::Reclaim(FrameId frame) {
  RequireIntact(frame < holders_.size(), "reference to a frame");
  Share(frame);
}

void FramePool::FreeUnclaimed() {
  for (FrameId frame = 0; frame < holders_.size(); ++frame) {
    if (holders_[frame] == 0) free_.push_back(frame);
  }
}

}  // namespace fastrl::replay
