#include "replay/sequence_gather.h"

#include <algorithm>

#include "replay/bytes.h"

namespace fastrl::replay {
namespace {

void BlankFields(std::span<const TransitionRing::Extent> fields, std::byte* const* columns,
                 size_t first_row, size_t rows) {
  for (const auto& field : fields) {
    std::fill_n(*columns++ + first_row * field.bytes, rows * field.bytes, std::byte{});
  }
}

void Pad(const TransitionRing& ring, const Sequences& out, size_t first_row, size_t rows) {
  const Samples& steps = out.steps;
  std::fill_n(steps.id + first_row, rows, -1);
  for (float* column : {steps.reward, steps.discount, steps.weight}) {
    std::fill_n(column + first_row, rows, 0.0f);
  }
  for (uint8_t* column : {out.terminated, out.truncated, out.mask}) {
    std::fill_n(column + first_row, rows, 0);
  }
  BlankFields(ring.step_fields(), steps.columns.step, first_row, rows);
  BlankFields(ring.next_fields(), steps.columns.next, first_row, rows);
  ring.observations().Blank(steps.columns.obs, first_row, rows);
  ring.observations().Blank(steps.columns.next_obs, first_row, rows);
}

}  // namespace

void SequenceGather::Gather(const TransitionRing& ring, std::span<const Slot> starts,
                            std::span<const float> weights, const Sequences& out) {
  const size_t length = out.steps.batch_size;
  FollowLinks(ring, starts, length);
  for (size_t i = 0; i < starts.size(); ++i) {
    const size_t first_row = i * length, real = lengths_[i];
    CopySteps(ring, std::span(slots_).subspan(first_row, real), weights[i], out, first_row);
    Pad(ring, out, first_row + real, length - real);
  }
}

// All sequences advance together, so that each one's wait for memory overlaps the others'.
void SequenceGather::FollowLinks(const TransitionRing& ring, std::span<const Slot> starts,
                                 size_t length) {
  slots_.resize(starts.size() * length);
  lengths_.assign(starts.size(), 1);
  for (size_t i = 0; i < starts.size(); ++i) {
    slots_[i * length] = starts[i];
    Prefetch(ring.bytes(starts[i]), ring.row_bytes());
  }
  bool any_open = true;
  for (size_t step = 1; step < length && any_open; ++step) {
    any_open = false;
    for (size_t i = 0; i < starts.size(); ++i) {
      if (lengths_[i] < step) continue;
      const Slot next = ring.row(slots_[i * length + step - 1]).next;
      if (next == kNoSlot) continue;
      Prefetch(ring.bytes(next), ring.row_bytes());
      slots_[i * length + lengths_[i]++] = next;
      any_open = true;
    }
  }
}

void SequenceGather::CopySteps(const TransitionRing& ring, std::span<const Slot> slots,
                               float weight, const Sequences& out, size_t first_row) {
  const Samples& steps = out.steps;
  const size_t count = slots.size();
  for (size_t i = 0, at = first_row; i < count; ++i, ++at) {
    const Row& row = ring.row(slots[i]);
    steps.id[at] = ring.IdOf(slots[i]);
    steps.reward[at] = row.reward;
    steps.discount[at] = row.terminated ? 0 : gamma_;
    steps.weight[at] = weight;
    out.terminated[at] = row.terminated != 0;
    out.truncated[at] = row.closes_episode && !row.terminated;
    out.mask[at] = 1;
  }
  ring.CopyOut(ring.step_fields(), slots, steps.columns.step, first_row);
  ring.CopyOut(ring.next_fields(), slots, steps.columns.next, first_row);

  observations_.resize(count);
  for (size_t i = 0; i < count; ++i) observations_[i] = ring.obs(slots[i]);
  ring.observations().Gather(observations_, steps.columns.obs, first_row);
  for (size_t i = 0; i < count; ++i) observations_[i] = ring.next_obs(slots[i]);
  ring.observations().Gather(observations_, steps.columns.next_obs, first_row);
}

}  // namespace fastrl::replay
