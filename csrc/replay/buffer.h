#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "replay/hindsight.h"
#include "replay/layout.h"
#include "replay/mirror.h"
#include "replay/priorities.h"
#include "replay/random.h"
#include "replay/sequence_gather.h"
#include "replay/stream.h"
#include "replay/transition_ring.h"
#include "replay/window_gather.h"

namespace fastrl::replay {

struct BufferConfig {
  Layout layout;
  uint32_t capacity;
  uint32_t num_envs;
  uint32_t n_step;
  double gamma;
  bool drops_reset_rows;  // The row after an episode's end is no transition.
  uint64_t seed;
  size_t memory_limit;  // In bytes.
  std::optional<PriorityConfig> priorities;
  std::optional<HindsightConfig> hindsight;
  bool mirrored = false;     // A device keeps a copy, draws the samples and owns the priorities.
  uint32_t start_every = 1;  // See TransitionRing.
};

// A replay buffer: uniform or prioritized, with or without hindsight goals.
//
// A call with a bad argument throws std::invalid_argument and changes nothing.
// Not thread-safe: the caller serializes access.
class Buffer {
 public:
  explicit Buffer(const BufferConfig& config);

  size_t size() const { return ring_.size(); }
  size_t num_drawable() const { return ring_.num_drawable(); }
  size_t touched_bytes() const;

  // Adds the rows in order. Returns whether one seems misjudged: stored though it looks like a
  // reset row, or, with drops_reset_rows, dropped though it does not.
  bool Add(const Steps& steps);

  // Closes the environments' open episodes; their next rows start new ones.
  void EndEpisodes(std::span<const int64_t> envs);

  // The batches are those that as many calls for one batch would give.
  RelabelledSteps Sample(const Samples& out, float beta);

  // Each sequence begins with a transition that Sample could have drawn.
  void SampleSequences(const Sequences& out, float beta);

  // Starts the random stream again, as construction with this seed does.
  void Reseed(uint64_t seed) { random_ = Random(seed); }

  void UpdatePriorities(std::span<const int64_t> ids, std::span<const double> priorities);

  void Save(const Writer& write) const;
  void Load(const Reader& read);  // Into a new buffer, which must be discarded if this throws.

  const TransitionRing& ring() const { return ring_; }
  Mirror& mirror();  // Of a mirrored buffer.

  // The state that a mirror's device owns: the random stream, then any priorities, as files have
  // them. The device takes it after construction or Load, and gives it back before Save.
  void SaveSampler(const Writer& write) const;
  void LoadSampler(const Reader& read);

 private:
  enum Ended : uint8_t { kNotEnded, kEndedByStoredRow, kEndedByMaskedRow };

  void RequireKnownEnvs(std::span<const int64_t> envs) const;
  void AdmitChanges();
  void RequireDrawable() const;
  void Draw(float beta, float* weights);  // Into drawn_.
  void DrawUniformly(float* weights);

  bool drops_reset_rows_;
  size_t memory_limit_;
  TransitionRing ring_;
  WindowGather gather_;
  SequenceGather sequence_gather_;
  Random random_;
  std::vector<uint8_t> just_ended_;  // Per environment: an Ended, for its latest row.
  std::optional<Priorities> priorities_;
  std::optional<Hindsight> hindsight_;
  std::optional<Mirror> mirror_;
  std::vector<Slot> drawn_;  // Scratch, as is the next.
  std::vector<float> weights_;
};

}  // namespace fastrl::replay
