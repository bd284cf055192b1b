#include "replay/observation_store.h"

#include <cstring>
#include <map>
#include <utility>

#include "replay/bytes.h"

namespace fastrl::replay {

ObservationStore::ObservationStore(std::span<const ObservationKey> keys, size_t max_observations) {
  std::map<size_t, std::vector<Part>> parts_by_depth;
  for (size_t key = 0; key < keys.size(); ++key) {
    auto& parts = parts_by_depth[keys[key].depth];
    const size_t offset = parts.empty() ? 0 : parts.back().offset + parts.back().bytes;
    parts.push_back({key, offset, keys[key].frame_bytes});
  }
  for (auto& [depth, parts] : parts_by_depth) {
    if (depth > UINT32_MAX / max_observations) {
      Refuse("capacity times frame_stack must be below 2**31");
    }
    FramePool pool(parts.back().offset + parts.back().bytes, max_observations * depth);
    stacks_.push_back({depth, width_, std::move(parts), std::move(pool)});
    width_ += depth;
  }
}

bool ObservationStore::Stack::Holds(FrameId frame, Source source, size_t position) const {
  const std::byte* stored = pool.data(frame);
  for (const Part& part : parts) {
    if (std::memcmp(stored + part.offset, Locate(source, part, position), part.bytes)) return false;
  }
  return true;
}

FrameId ObservationStore::Stack::Insert(Source source, size_t position) {
  const FrameId frame = pool.Allocate();
  std::byte* stored = pool.data(frame);
  for (const Part& part : parts) {
    CopyBytes(stored + part.offset, Locate(source, part, position), part.bytes);
  }
  return frame;
}

size_t ObservationStore::touched_bytes() const {
  size_t bytes = 0;
  for (const Stack& stack : stacks_) bytes += stack.pool.touched_bytes();
  return bytes;
}

void ObservationStore::Reserve(size_t count) {
  for (Stack& stack : stacks_) stack.pool.Reserve(count * stack.depth);
}

bool ObservationStore::Equals(const FrameId* stored, Source source) const {
  for (const Stack& stack : stacks_) {
    for (size_t position = 0; position < stack.depth; ++position) {
      if (!stack.Holds(*stored++, source, position)) return false;
    }
  }
  return true;
}

void ObservationStore::Store(Source source, const FrameId* previous, FrameId* stored) {
  for (Stack& stack : stacks_) {
    for (size_t position = 0; position < stack.depth; ++position) {
      const size_t i = stack.first_id + position;
      const bool is_newest = position + 1 == stack.depth;
      if (previous && !is_newest && stack.Holds(previous[i + 1], source, position)) {
        stored[i] = stack.pool.Share(previous[i + 1]);
      } else if (position > 0 && stack.Holds(stored[i - 1], source, position)) {
        stored[i] = stack.pool.Share(stored[i - 1]);
      } else {
        stored[i] = stack.Insert(source, position);
      }
    }
  }
}

void ObservationStore::Share(const FrameId* original, FrameId* stored) {
  for (Stack& stack : stacks_) {
    for (size_t i = 0; i < stack.depth; ++i) *stored++ = stack.pool.Share(*original++);
  }
}

void ObservationStore::Release(const FrameId* stored) {
  for (Stack& stack : stacks_) {
    for (size_t i = 0; i < stack.depth; ++i) stack.pool.Release(*stored++);
  }
}

void ObservationStore::Gather(std::span<const FrameId* const> stored, std::byte* const* columns,
                              size_t first_row) const {
  for (const Stack& stack : stacks_) {
    for (size_t i = 0; i < stored.size() + kLookahead; ++i) {
      for (size_t position = 0; position < stack.depth; ++position) {
        const size_t id = stack.first_id + position;
        if (i < stored.size()) Prefetch(stack.pool.data(stored[i][id]), stack.pool.frame_bytes());
        if (i < kLookahead) continue;
        const std::byte* frame = stack.pool.data(stored[i - kLookahead][id]);
        const size_t target = (first_row + i - kLookahead) * stack.depth + position;
        for (const Part& part : stack.parts) {
          CopyBytes(columns[part.key] + target * part.bytes, frame + part.offset, part.bytes);
        }
      }
    }
  }
}

void ObservationStore::Blank(std::byte* const* columns, size_t first_row, size_t rows) const {
  for (const Stack& stack : stacks_) {
    for (const Part& part : stack.parts) {
      const size_t bytes = stack.depth * part.bytes;
      std::fill_n(columns[part.key] + first_row * bytes, rows * bytes, std::byte{});
    }
  }
}

const std::byte* ObservationStore::NewestFrame(const FrameId* stored, size_t key) const {
  for (const Stack& stack : stacks_) {
    for (const Part& part : stack.parts) {
      if (part.key != key) continue;
      return stack.pool.data(stored[stack.first_id + stack.depth - 1]) + part.offset;
    }
  }
  Refuse("the observation has no key number ", key);
}

void ObservationStore::Save(const Writer& write) const {
  for (const Stack& stack : stacks_) stack.pool.Save(write);
}

void ObservationStore::Load(const Reader& read) {
  for (Stack& stack : stacks_) stack.pool.Load(read);
}

void ObservationStore::Reclaim(const FrameId* stored) {
  for (Stack& stack : stacks_) {
    for (size_t i = 0; i < stack.depth; ++i) stack.pool.Reclaim(*stored++);
  }
}

void ObservationStore::FreeUnclaimed() {
  for (Stack& stack : stacks_) stack.pool.FreeUnclaimed();
}

}  // namespace fastrl::replay
