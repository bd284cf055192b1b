#include "replay/mirror.h"

#include <algorithm>
#include <cstring>

#include "replay/bytes.h"
#include "replay/errors.h"

namespace fastrl::replay {
namespace {

constexpr size_t kPacketAlignment = 16;  // The widest word that a kernel copies.

size_t PacketAligned(size_t offset) { return (offset + kPacketAlignment - 1) & -kPacketAlignment; }

}  // namespace

std::vector<Mirror::Table> Mirror::TablesOf(const TransitionRing& ring) {
  std::vector<Table> tables{{ring.row_bytes(), 0, ring.size()}};
  for (const auto& stack : ring.observations().stacks()) {
    tables.push_back({stack.pool.frame_bytes(), stack.depth, stack.pool.size()});
  }
  return tables;
}

std::vector<FieldPlace> Mirror::PlacesOf(const TransitionRing& ring) {
  const auto stacks = ring.observations().stacks();
  size_t keys = 0;
  for (const auto& stack : stacks) keys += stack.parts.size();

  std::vector<FieldPlace> places(2 * keys);
  for (const bool is_next : {false, true}) {
    for (size_t i = 0; i < stacks.size(); ++i) {
      const size_t first_id = is_next * ring.observations().width() + stacks[i].first_id;
      for (const auto& part : stacks[i].parts) {
        places[is_next * keys + part.key] = {
            .table = 1 + i,
            .from_window_end = is_next,
            .frame_ids_offset = sizeof(Row) + first_id * sizeof(FrameId),
            .depth = stacks[i].depth,
            .offset = part.offset,
            .bytes = part.bytes};
      }
    }
  }
  for (const bool is_next : {false, true}) {
    for (const auto [offset, bytes] : is_next ? ring.next_fields() : ring.step_fields()) {
      places.push_back({kRowTable, is_next, 0, 1, offset, bytes});
    }
  }
  return places;
}

void Mirror::Note(const TransitionRing& ring) {
  queued_.resize(ring.observations().stacks().size() + 2);
  auto& rows = queued_[kRowTable];
  const int64_t first_new = std::max(noted_, ring.added() - ring.size());
  const size_t queued_before = rows.size();
  for (int64_t id = first_new; id < ring.added(); ++id) rows.push_back(ring.SlotOf(id));
  NoteNewFrames(ring, std::span(rows).subspan(queued_before));

  // An older row changes by becoming drawable, or by gaining a link, which only windows follow.
  const auto note_if_older = [&](Slot slot) {
    if (slot != kNoSlot && ring.IdOf(slot) < first_new) rows.push_back(slot);
  };
  for (const Slot slot : ring.changes()) {
    note_if_older(slot);
    queued_.back().push_back(ring.IdOf(slot));
  }
  for (int64_t id = first_new; id < ring.added() && ring.n_step() > 1; ++id) {
    Slot& last = last_[ring.row(ring.SlotOf(id)).env];
    note_if_older(last);
    last = ring.SlotOf(id);
  }
  noted_ = ring.added();
}

// A frame that any older row holds has been sent. So the new ones are among those whose holders
// are all new, and the pools need keep no record, which buffers on the host would pay for.
void Mirror::NoteNewFrames(const TransitionRing& ring, std::span<const int64_t> new_slots) {
  const auto stacks = ring.observations().stacks();
  holders_.resize(stacks.size());
  for (size_t i = 0; i < stacks.size(); ++i) {
    const auto& stack = stacks[i];
    const auto for_each_frame = [&](auto visit) {
      for (const auto slot : new_slots) {
        for (const FrameId* stored : {ring.obs(slot), ring.next_obs(slot)}) {
          std::for_each_n(stored + stack.first_id, stack.depth, visit);
        }
      }
    };
    auto& holders = holders_[i];
    holders.resize(stack.pool.size());
    for_each_frame([&](FrameId frame) {
      if (++holders[frame] == stack.pool.holders(frame)) queued_[1 + i].push_back(frame);
    });
    for_each_frame([&](FrameId frame) { holders[frame] = 0; });
  }
}

Mirror::Packet Mirror::Pack(const TransitionRing& ring, size_t first,
                            std::span<std::byte> packet) const {
  const auto tables = TablesOf(ring);
  const auto stacks = ring.observations().stacks();
  Packet packed{{}, first};
  size_t end = 0, to_skip = first;
  for (size_t table = 0; table < queued_.size(); ++table) {
    const size_t skipped = std::min(to_skip, queued_[table].size());
    const auto indices = std::span(queued_[table]).subspan(skipped);
    to_skip -= skipped;

    const size_t bytes = table < tables.size() ? tables[table].item_bytes : 0;
    const size_t room = packet.size() - std::min(packet.size(), end + 2 * kPacketAlignment);
    const size_t count = std::min(indices.size(), room / (sizeof(int64_t) + bytes));
    if (count > 0) {
      const size_t start = PacketAligned(end);
      const size_t items = PacketAligned(start + count * sizeof(int64_t));
      std::memcpy(packet.data() + start, indices.data(), count * sizeof(int64_t));
      for (size_t i = 0; i < count && bytes > 0; ++i) {
        const std::byte* item =
            table == kRowTable ? ring.bytes(indices[i]) : stacks[table - 1].pool.data(indices[i]);
        CopyBytes(packet.data() + items + i * bytes, item, bytes);
      }
      packed.sections.push_back({table, count, start, items});
      packed.next += count;
      end = items + count * bytes;
    }
    if (count < indices.size()) {
      if (packed.sections.empty()) Refuse("an item of ", bytes, " bytes does not fit the packet");
      return packed;
    }
  }
  packed.next = 0;
  return packed;
}

void Mirror::Forget() {
  for (auto& indices : queued_) indices.clear();
}

}  // namespace fastrl::replay
