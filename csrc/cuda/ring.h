// The device's copy of a replay::TransitionRing, and the kernels that keep it up to date.
//
// A CUDA graph replays the arguments that it captured. So whatever changes as the buffer fills is
// reached through a pointer, and nothing that has been allocated ever moves.
#pragma once

#include "cuda/thread.h"
#include "replay/layout.h"

namespace fastrl::cuda {

using replay::kNoSlot;
using replay::Row;
using replay::Slot;

// Equally sized items, rows or frames, in chunks of 2^chunk_bits. It grows by listing more chunks.
struct Table {
  std::byte* const* chunks;
  size_t item_bytes;
  int chunk_bits;

  FASTRL_HOST_DEVICE std::byte* item(size_t index) const {
    const size_t within_chunk = index & ((size_t{1} << chunk_bits) - 1);
    return chunks[index >> chunk_bits] + within_chunk * item_bytes;
  }
};

struct Fill {
  int64_t added;
  Slot head;  // added % capacity, which is slow to work out on a GPU.
};

struct Ring {
  Table rows;
  Fill* fill;
  uint32_t capacity;
  uint32_t n_step;

  FASTRL_HOST_DEVICE uint32_t size() const {
    return fill->added < capacity ? static_cast<uint32_t>(fill->added) : capacity;
  }

  FASTRL_HOST_DEVICE const Row& row(Slot slot) const {
    return *reinterpret_cast<const Row*>(rows.item(slot));
  }

  FASTRL_HOST_DEVICE bool WasAdded(int64_t id) const { return id >= 0 && id < fill->added; }

  FASTRL_HOST_DEVICE int64_t IdOf(Slot slot) const {
    return fill->added - fill->head + slot - (slot < fill->head ? 0 : capacity);
  }

  // kNoSlot for any id that the ring does not hold.
  FASTRL_HOST_DEVICE Slot SlotOf(int64_t id) const {
    if (!WasAdded(id) || fill->added - id > capacity) return kNoSlot;
    const int64_t slot = fill->head - (fill->added - id);
    return static_cast<Slot>(slot < 0 ? slot + capacity : slot);
  }

  // Calls `visit` on each row of the n-step window that starts at `slot`, and returns the last.
  template <class Visit>
  FASTRL_HOST_DEVICE Slot WalkWindow(Slot slot, Visit visit) const {
    visit(row(slot));
    for (uint32_t length = 1; length < n_step && row(slot).next != kNoSlot; ++length) {
      slot = row(slot).next;
      visit(row(slot));
    }
    return slot;
  }
};

struct SetFill {
  Fill* target;
  Fill fill;

  FASTRL_HOST_DEVICE size_t threads() const { return 1; }
  FASTRL_HOST_DEVICE void operator()(size_t) const { *target = fill; }
};

// Copies items that lie end to end to their places in a table, a word per thread. An index may
// repeat only with the same contents.
struct Insert {
  Table table;
  const int64_t* indices;
  const std::byte* items;
  size_t count;
  unsigned width;

  FASTRL_HOST_DEVICE size_t threads() const { return count * (table.item_bytes / width); }

  FASTRL_HOST_DEVICE void operator()(size_t word) const {
    const size_t byte = word * width;
    CopyWord(table.item(indices[byte / table.item_bytes]) + byte % table.item_bytes, items + byte,
             width);
  }
};

}  // namespace fastrl::cuda
