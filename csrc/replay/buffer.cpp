#include "replay/buffer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "replay/errors.h"

namespace fastrl::replay {
namespace {

const BufferConfig& Checked(const BufferConfig& config) {
  if (config.capacity == 0 || config.capacity > INT32_MAX || config.num_envs == 0 ||
      config.n_step == 0) {
    Refuse("capacity, num_envs and n_step must be from 1 to 2**31 - 1");
  }
  return config;
}

void RequireFiniteRewards(const Steps& steps) {
  int non_finite = 0;  // Sought first, because a loop without an exit is vectorized.
  for (size_t i = 0; i < steps.count; ++i) non_finite |= !std::isfinite(steps.reward[i]);
  for (size_t i = 0; non_finite && i < steps.count; ++i) {
    if (!std::isfinite(steps.reward[i]) && (!steps.valid || steps.valid[i])) {
      Refuse("reward[", i, "] is ", steps.reward[i], "; expected a finite number");
    }
  }
}

}  // namespace

Buffer::Buffer(const BufferConfig& config)
    : drops_reset_rows_(Checked(config).drops_reset_rows),
      memory_limit_(config.memory_limit),
      ring_(config.layout, config.capacity, config.num_envs, config.n_step, config.start_every),
      gather_(config.gamma),
      sequence_gather_(config.gamma),
      random_(config.seed),
      just_ended_(config.num_envs) {
  if (config.priorities) priorities_.emplace(*config.priorities, config.capacity);
  if (config.hindsight) hindsight_.emplace(*config.hindsight, config.layout, config.num_envs);
  if (config.mirrored) mirror_.emplace(config.num_envs);
}

size_t Buffer::touched_bytes() const {
  size_t bytes = ring_.touched_bytes();
  if (priorities_) bytes += size() * sizeof(double) * 8 / 7;  // Leaves, and an eighth per level.
  if (hindsight_) bytes += hindsight_->episodes().touched_bytes();
  return bytes;
}

bool Buffer::Add(const Steps& steps) {
  if (steps.env) RequireKnownEnvs({steps.env, steps.count});
  RequireFiniteRewards(steps);
  if (touched_bytes() > memory_limit_) {
    throw OutOfMemory(Sentence(
        "the buffer has taken all ", memory_limit_ / 1e9, " GB of memory with ", size(),
        " transitions, because few observations continue the one before; lower the capacity"));
  }
  ring_.Reserve(steps.count);

  bool misjudged = false;
  for (size_t i = 0; i < steps.count; ++i) {
    const auto env = static_cast<uint32_t>(steps.env ? steps.env[i] : i);
    const uint8_t ended = std::exchange(just_ended_[env], kNotEnded);
    const bool masked = steps.valid && !steps.valid[i];
    // A reset row starts from the final observation and has neither flag set.
    if (ended && drops_reset_rows_) {
      misjudged |= !masked && ended == kEndedByStoredRow && ring_.Jumps(steps, i, env);
      continue;
    }
    if (masked) {
      const bool ends = steps.terminated[i] || steps.truncated[i];
      if (ends && drops_reset_rows_) just_ended_[env] = kEndedByMaskedRow;
      continue;
    }

    const auto [slot, repeats_observation, continues_episode] = ring_.Append(steps, i, env);
    if (hindsight_) hindsight_->episodes().Append(slot, env, continues_episode);
    const bool ends = ring_.row(slot).closes_episode;
    just_ended_[env] = ends ? kEndedByStoredRow : kNotEnded;
    misjudged |= ended && repeats_observation && !ends;
  }
  AdmitChanges();
  return misjudged;
}

void Buffer::EndEpisodes(std::span<const int64_t> envs) {
  RequireKnownEnvs(envs);
  for (const int64_t env : envs) {
    ring_.CloseEpisode(static_cast<uint32_t>(env));
    just_ended_[env] = kNotEnded;
  }
  AdmitChanges();
}

RelabelledSteps Buffer::Sample(const Samples& out, float beta) {
  RequireDrawable();
  RelabelledSteps relabelled;
  drawn_.resize(out.batch_size);
  for (size_t batch = 0; batch < out.batches; ++batch) {
    const size_t first_row = batch * out.batch_size;
    Draw(beta, out.weight + first_row);
    gather_.Gather(ring_, drawn_, out, first_row);
    if (hindsight_) hindsight_->Relabel(ring_, random_, drawn_, out, first_row, relabelled);
  }
  return relabelled;
}

void Buffer::SampleSequences(const Sequences& out, float beta) {
  RequireDrawable();
  drawn_.resize(out.steps.batches);
  weights_.resize(out.steps.batches);
  Draw(beta, weights_.data());
  sequence_gather_.Gather(ring_, drawn_, weights_, out);
}

void Buffer::UpdatePriorities(std::span<const int64_t> ids, std::span<const double> priorities) {
  if (!priorities_) Refuse("this buffer has no priorities");
  if (ids.size() != priorities.size()) {
    Refuse("got ", priorities.size(), " priorities for ", ids.size(), " ids");
  }
  priorities_->Update(ring_, ids, priorities);
}

void Buffer::Save(const Writer& write) const {
  write(&random_, sizeof random_);
  write(just_ended_.data(), just_ended_.size());
  ring_.Save(write);
  if (priorities_) priorities_->Save(ring_, write);
}

void Buffer::Load(const Reader& read) {
  read(&random_, sizeof random_);
  read(just_ended_.data(), just_ended_.size());
  ring_.Load(read);
  if (priorities_) priorities_->Load(ring_, read);
  if (hindsight_) hindsight_->Rebuild(ring_);
  if (mirror_) mirror_->Note(ring_);
}

Mirror& Buffer::mirror() {
  if (!mirror_) Refuse("this buffer has no mirror");
  return *mirror_;
}

void Buffer::SaveSampler(const Writer& write) const {
  write(&random_, sizeof random_);
  if (priorities_) priorities_->Save(ring_, write);
}

void Buffer::LoadSampler(const Reader& read) {
  read(&random_, sizeof random_);
  if (priorities_) priorities_->Load(ring_, read);
}

void Buffer::RequireKnownEnvs(std::span<const int64_t> envs) const {
  const auto num_envs = static_cast<int64_t>(just_ended_.size());
  for (size_t i = 0; i < envs.size(); ++i) {
    if (envs[i] < 0 || envs[i] >= num_envs) {
      Refuse("env_ids[", i, "] is ", envs[i], "; expected 0 to ", num_envs - 1,
             " with num_envs=", num_envs);
    }
  }
}

void Buffer::AdmitChanges() {
  if (mirror_) {
    mirror_->Note(ring_);
  } else if (priorities_) {
    priorities_->Admit(ring_);
  }
  ring_.ForgetChanges();
}

void Buffer::RequireDrawable() const {
  if (size() == 0) Refuse("cannot sample: the buffer is empty");
  if (num_drawable() == 0) {
    Refuse("cannot sample: none of the ", size(),
           " transitions has a complete window of n_step=", ring_.n_step(),
           " yet; wait until num_drawable is positive");
  }
}

void Buffer::Draw(float beta, float* weights) {
  if (priorities_) {
    priorities_->Draw(random_, beta, drawn_, weights);
  } else {
    DrawUniformly(weights);
  }
}

void Buffer::DrawUniformly(float* weights) {
  for (Slot& slot : drawn_) slot = random_.Below(ring_.size());
  // Redrawing is cheaper than keeping a list of the drawable rows: pending ones are rare, and
  // fewer lie between two starts than a sequence goes on to copy.
  if (num_drawable() < size()) {
    for (Slot& slot : drawn_) {
      while (!ring_.row(slot).is_drawable()) slot = random_.Below(ring_.size());
    }
  }
  std::fill_n(weights, drawn_.size(), 1.0f);
}

}  // namespace fastrl::replay
