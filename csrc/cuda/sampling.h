// The kernels that draw a batch and copy it out, in the order in which they run.
//
// Sample i takes number i of the random stream, as it does on the host. Later kernels find the
// drawn rows through the batch's ids, so a batch of any size needs no memory but its own.
#pragma once

#include <cfloat>

#include "cuda/sampler.h"

namespace fastrl::cuda {

// A number that is either fixed at launch, or read from device memory each time the kernel runs.
struct Scalar {
  const float* address;
  float fixed;

  FASTRL_HOST_DEVICE float value() const { return address ? *address : fixed; }
};

struct Draw {
  Sampler sampler;
  size_t batches;  // At most Scratch::kMostBatches.
  size_t batch_size;
  Scalar beta;
  double gamma;
  int64_t* id;
  float* reward;
  float* discount;
  float* weight;

  FASTRL_HOST_DEVICE size_t threads() const { return batches * batch_size; }
};

// Sets this round's random numbers aside. A draw that cannot be made leaves the batch untouched.
struct BeginDraw : Draw {
  FASTRL_HOST_DEVICE size_t threads() const { return batches; }

  FASTRL_HOST_DEVICE void operator()(size_t batch) const {
    Scratch& scratch = *sampler.scratch;
    scratch.smallest_mass[batch] = DBL_MAX;
    if (batch > 0) return;
    scratch.total_mass = sampler.prioritized() ? sampler.tree.Total() : sampler.ring.size();
    scratch.can_draw = false;
    if (!(beta.value() >= 0 && beta.value() <= 1)) {
      sampler.Report({Fault::kBeta, 0, 0, beta.value()});
    } else if (scratch.total_mass == 0) {
      sampler.Report({Fault::kNoMass, 0, 0, 0});
    } else {
      scratch.can_draw = true;
      scratch.random = sampler.saved->random;
      sampler.saved->random.Skip(Draw::threads());
    }
  }
};

struct DrawIds : Draw {
  FASTRL_HOST_DEVICE void operator()(size_t i) const {
    if (!sampler.scratch->can_draw) return;
    replay::Random random = sampler.scratch->random;
    random.Skip(i);
    id[i] = sampler.ring.IdOf(sampler.prioritized() ? ByMass(i, random) : Uniformly(random));
  }

  // From this sample's own share of the total.
  FASTRL_HOST_DEVICE Slot ByMass(size_t i, replay::Random random) const {
    const double share = sampler.scratch->total_mass / static_cast<double>(batch_size);
    const Slot slot =
        sampler.tree.Find((static_cast<double>(i % batch_size) + random.Fraction()) * share);
    AtomicMin(&sampler.scratch->smallest_mass[i / batch_size], sampler.tree.leaf(slot));
    return slot;
  }

  FASTRL_HOST_DEVICE Slot Uniformly(replay::Random random) const {
    const uint32_t size = sampler.ring.size();
    replay::Random retries = random.Fork();  // The stream's next number is another sample's.
    Slot slot = random.Below(size);
    // With one drawable row, the tries run out with probability e^-64. No kernel may spin for ever.
    for (size_t left = size_t{64} * size; left > 0 && sampler.ring.row(slot).pending; --left) {
      slot = retries.Below(size);
    }
    return slot;
  }
};

// Folds each window into a reward and a discount, and works out the importance weight.
struct ScoreWindows : Draw {
  FASTRL_HOST_DEVICE void operator()(size_t i) const {
    const Slot start = sampler.scratch->can_draw ? sampler.ring.SlotOf(id[i]) : kNoSlot;
    if (start == kNoSlot) return;
    double sum = 0, factor = 1;
    const Slot end = sampler.ring.WalkWindow(start, [&](const Row& row) {
      sum += factor * row.reward;
      factor *= gamma;
    });
    reward[i] = static_cast<float>(sum);
    discount[i] = sampler.ring.row(end).terminated ? 0 : static_cast<float>(factor);
    weight[i] = sampler.prioritized() ? Weight(i, start) : 1;
  }

  // (N P(i))^-beta over its largest value in the batch: N and the total cancel.
  FASTRL_HOST_DEVICE float Weight(size_t i, Slot slot) const {
    const double smallest = sampler.scratch->smallest_mass[i / batch_size];
    return Power(static_cast<float>(smallest / sampler.tree.leaf(slot)), beta.value());
  }
};

// Fills several arrays of a batch, a word per thread: writes are contiguous, and so are reads
// within a frame.
struct Gather {
  static constexpr size_t kMostArrays = 16;

  struct Array {
    replay::FieldPlace place;
    Table frames;
    std::byte* target;
    unsigned width;
    size_t end_thread;  // Its threads follow those of the array before it.
  };

  Ring ring;
  const Scratch* scratch;
  const int64_t* id;
  size_t num_arrays;
  Array arrays[kMostArrays];

  FASTRL_HOST_DEVICE size_t threads() const {
    return num_arrays ? arrays[num_arrays - 1].end_thread : 0;
  }

  FASTRL_HOST_DEVICE void operator()(size_t thread) const {
    size_t which = 0, first_thread = 0;
    while (thread >= arrays[which].end_thread) first_thread = arrays[which++].end_thread;
    const Array& array = arrays[which];
    const replay::FieldPlace& place = array.place;

    const size_t byte = (thread - first_thread) * array.width;
    const size_t frame = byte / place.bytes;
    Slot slot = scratch->can_draw ? ring.SlotOf(id[frame / place.depth]) : kNoSlot;
    if (slot == kNoSlot) return;
    if (place.from_window_end) slot = ring.WalkWindow(slot, [](const Row&) {});

    const std::byte* source = ring.rows.item(slot);
    if (place.table != replay::kRowTable) {
      const auto* frame_ids = reinterpret_cast<const uint32_t*>(source + place.frame_ids_offset);
      source = array.frames.item(frame_ids[frame % place.depth]);
    }
    CopyWord(array.target + byte, source + place.offset + byte % place.bytes, array.width);
  }
};

}  // namespace fastrl::cuda
