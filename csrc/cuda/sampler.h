// The state that sampling and priority updates keep on the device.
#pragma once

#include <cmath>

#include "cuda/ring.h"
#include "cuda/sum_tree.h"
#include "cuda/thread.h"
#include "replay/random.h"

namespace fastrl::cuda {

// The start of what replay::Buffer::SaveSampler writes. The leaves follow it there.
struct SavedState {
  replay::Random random;
  double largest_mass;
};
static_assert(sizeof(SavedState) == 16);

// A kernel cannot throw, so it leaves this for the host. fastrl/cuda/faults.py reads it.
struct Fault {
  enum Kind : int64_t { kNone, kPriority, kOverflow, kUnknownId, kPendingId, kNoMass, kBeta };

  Kind kind;
  int64_t position;
  int64_t id;
  double value;
};
static_assert(sizeof(Fault) == 32);

// What one kernel of a call hands to the next. It starts as zeros.
struct Scratch {
  static constexpr size_t kMostBatches = 256;  // That one round of kernels draws.

  Fill fill;
  uint32_t first_bad;  // Counted from the end of an update, so that 0 is none.
  bool can_draw;
  replay::Random random;  // As it was before this round.
  double total_mass;
  double smallest_mass[kMostBatches];
};

struct Sampler {
  Ring ring;
  SumTree tree;
  SavedState* saved;
  Fault* fault;
  Scratch* scratch;
  uint32_t* claims;  // Per slot: 1 + the last position of an update that names it, else 0.

  FASTRL_HOST_DEVICE bool prioritized() const { return tree.nodes != nullptr; }

  // For one thread of a kernel at most. The earliest fault is kept until the host clears it.
  FASTRL_HOST_DEVICE void Report(Fault found) const {
    if (fault->kind == Fault::kNone) *fault = found;
  }
};

// The device's powf does not promise to be exact for an exponent of 1.
FASTRL_HOST_DEVICE inline float Power(float base, float exponent) {
  return exponent == 1 ? base : powf(base, exponent);
}

}  // namespace fastrl::cuda
