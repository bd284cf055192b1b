#include "replay/transition_ring.h"

#include <numeric>

#include "replay/bytes.h"

namespace fastrl::replay {
namespace {

using Extent = TransitionRing::Extent;

size_t TotalBytes(const std::vector<size_t>& fields) {
  return std::reduce(fields.begin(), fields.end());
}

size_t FieldsOffset(const ObservationStore& observations) {
  return sizeof(Row) + 2 * observations.width() * sizeof(FrameId);
}

std::vector<Extent> Pack(const std::vector<size_t>& fields, size_t offset) {
  std::vector<Extent> extents;
  for (const size_t bytes : fields) {
    extents.push_back({offset, bytes});
    offset += bytes;
  }
  return extents;
}

size_t RowBytes(const Layout& layout, const ObservationStore& observations) {
  const size_t bytes =
      FieldsOffset(observations) + TotalBytes(layout.step_bytes) + TotalBytes(layout.next_bytes);
  return (bytes + alignof(Row) - 1) / alignof(Row) * alignof(Row);
}

void CopyIn(std::span<const Extent> fields, const std::byte* const* columns, size_t i,
            std::byte* row) {
  for (const Extent& field : fields) {
    CopyBytes(row + field.offset, *columns++ + i * field.bytes, field.bytes);
  }
}

}  // namespace

TransitionRing::TransitionRing(const Layout& layout, uint32_t capacity, uint32_t num_envs,
                               uint32_t n_step, uint32_t start_every)
    : capacity_(capacity),
      n_step_(n_step),
      start_every_(start_every),
      observations_(layout.obs, size_t{2} * capacity),
      step_fields_(Pack(layout.step_bytes, FieldsOffset(observations_))),
      next_fields_(
          Pack(layout.next_bytes, FieldsOffset(observations_) + TotalBytes(layout.step_bytes))),
      row_bytes_(RowBytes(layout, observations_)),
      rows_(capacity * row_bytes_),
      envs_(num_envs) {}

void TransitionRing::CopyOut(std::span<const Extent> fields, std::span<const Slot> slots,
                             std::byte* const* columns, size_t first_row) const {
  for (const auto [offset, size] : fields) {
    std::byte* target = *columns++ + first_row * size;
    for (const Slot slot : slots) {
      CopyBytes(target, bytes(slot) + offset, size);
      target += size;
    }
  }
}

TransitionRing::Appended TransitionRing::Append(const Steps& steps, size_t i, uint32_t env) {
  const Slot slot = head_;
  if (full()) Evict(slot);
  head_ = After(slot);
  ++added_;

  const Slot last = envs_[env].last;
  const FrameId* previous = last == kNoSlot ? nullptr : next_obs(last);
  const ObservationStore::Source source{steps.columns.obs, i};
  const bool repeats_observation = previous && observations_.Equals(previous, source);
  FrameId* stored = frames(slot);
  if (repeats_observation) {
    observations_.Share(previous, stored);
  } else {
    CloseEpisode(env);
    observations_.Store(source, previous, stored);
  }
  observations_.Store({steps.columns.next_obs, i}, stored, stored + observations_.width());

  Row& row = mutable_row(slot);
  row.env = env;
  row.reward = steps.reward[i];
  row.terminated = steps.terminated[i] != 0;
  row.closes_episode = steps.terminated[i] || steps.truncated[i];
  row.between_starts = envs_[env].since_start + 1 < start_every_ && IsOpen(envs_[env]);
  CopyIn(step_fields_, steps.columns.step, i, reinterpret_cast<std::byte*>(&row));
  CopyIn(next_fields_, steps.columns.next, i, reinterpret_cast<std::byte*>(&row));
  return {slot, repeats_observation, Link(slot)};
}

void TransitionRing::CloseEpisode(uint32_t env) {
  if (envs_[env].last == kNoSlot) return;
  mutable_row(envs_[env].last).closes_episode = true;
  ReleasePending(envs_[env], 0);
}

void TransitionRing::Evict(Slot slot) {
  Env& env = envs_[row(slot).env];
  if (row(slot).pending) ReleasePending(env, env.num_pending - 1);  // Its environment stalled.
  num_between_starts_ -= row(slot).between_starts != 0;
  if (env.last == slot) env.last = kNoSlot;
  observations_.Release(obs(slot));
  observations_.Release(next_obs(slot));
}

// Makes `slot` its environment's newest step. Returns whether it continues an episode.
bool TransitionRing::Link(Slot slot) {
  Row& newest = mutable_row(slot);
  Env& env = envs_[newest.env];
  const bool continues_episode = IsOpen(env);
  if (continues_episode) mutable_row(env.last).next = slot;
  env.last = slot;
  env.since_start = newest.between_starts ? env.since_start + 1 : 0;
  newest.next = kNoSlot;

  newest.pending = true;
  if (env.num_pending++ == 0) env.first_pending = slot;
  ++num_pending_;
  ReleasePending(env, newest.closes_episode ? 0 : n_step_ - 1);
  if (newest.pending) changes_.push_back(slot);
  return continues_episode;
}

// Completes the windows of all but the environment's newest `keep` rows.
void TransitionRing::ReleasePending(Env& env, uint32_t keep) {
  for (; env.num_pending > keep; --env.num_pending, --num_pending_) {
    Row& released = mutable_row(env.first_pending);
    released.pending = false;
    num_between_starts_ += released.between_starts != 0;
    changes_.push_back(env.first_pending);
    env.first_pending = released.next;
  }
}

void TransitionRing::Save(const Writer& write) const {
  write(&added_, sizeof added_);
  write(rows_.data(), size() * row_bytes_);
  observations_.Save(write);
}

void TransitionRing::Load(const Reader& read) {
  read(&added_, sizeof added_);
  RequireIntact(added_ >= 0 && added_ < INT64_MAX / 2, "number of transitions");
  head_ = static_cast<Slot>(added_ % capacity_);
  read(rows_.data(), size() * row_bytes_);
  observations_.Load(read);

  // Links and counts are rebuilt rather than trusted, so they are consistent whatever was read.
  Slot slot = oldest();
  for (uint32_t i = 0; i < size(); ++i, slot = After(slot)) {
    RequireIntact(row(slot).env < envs_.size(), "environment id");
    observations_.Reclaim(obs(slot));
    observations_.Reclaim(next_obs(slot));
    Link(slot);
    ForgetChanges();
  }
  observations_.FreeUnclaimed();
}

}  // namespace fastrl::replay
