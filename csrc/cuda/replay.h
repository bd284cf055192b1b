#pragma once

#include <span>
#include <vector>

#include "cuda/queue.h"
#include "replay/layout.h"

namespace fastrl::cuda {

// Where a sample goes: `batches` batches of `batch_size` rows, end to end.
struct Samples {
  size_t batches;
  size_t batch_size;
  std::span<std::byte* const> fields;  // One array for each FieldPlace.
  float* reward;
  float* discount;
  float* weight;
  int64_t* id;
};

// The launches behind each call of a replay buffer on a device.
//
// It owns no memory and never changes, so repeating a call's launches, as a CUDA graph does, is the
// same as repeating the call. Calls share scratch memory: the caller keeps them in order.
struct Replay {
  Sampler sampler;
  std::vector<Table> tables;  // As replay::Mirror numbers them.
  std::vector<replay::FieldPlace> fields;
  double gamma;
  float alpha;
  float eps;

  // Applies a packet of replay::Mirror that has been copied to the device.
  void Apply(Queue& queue, const std::byte* packet, std::span<const replay::Section> sections,
             int64_t added) const;

  // Rebuilds the tree after its leaves have been written from outside.
  void SumLeaves(Queue& queue) const;

  void Sample(Queue& queue, const Samples& out, Scalar beta) const;

  // Overwritten ids are ignored, and of duplicates the last wins. If any id or priority is bad,
  // nothing is written and the first such entry becomes the Fault.
  void UpdatePriorities(Queue& queue, const int64_t* ids, const float* priorities,
                        uint32_t count) const;
};

}  // namespace fastrl::cuda
