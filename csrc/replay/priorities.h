#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "replay/layout.h"
#include "replay/random.h"
#include "replay/stream.h"
#include "replay/sum_tree.h"
#include "replay/transition_ring.h"

namespace fastrl::replay {

struct PriorityConfig {
  float alpha;
  float eps;
};

// Proportional prioritization (Schaul et al. 2016) of the rows of one ring.
//
// A row's mass is (priority + eps)^alpha, and zero while it is not drawable. Not thread-safe.
class Priorities {
 public:
  Priorities(PriorityConfig config, uint32_t capacity);

  // Gives the rows that the ring has just made drawable the largest priority seen.
  void Admit(const TransitionRing& ring);

  // Overwritten ids are ignored, and of duplicates the last wins. Throws before anything is
  // written if an id or a priority is bad.
  void Update(const TransitionRing& ring, std::span<const int64_t> ids,
              std::span<const double> priorities);

  // Draws one slot from each of slots.size() equal shares of the total mass, and writes their
  // importance weights divided by the largest. Throws, before drawing, if there is no mass.
  void Draw(Random& random, float beta, std::span<Slot> slots, float* weights);

  void Save(const TransitionRing& ring, const Writer& write) const;
  void Load(const TransitionRing& ring, const Reader& read);

 private:
  PriorityConfig config_;
  SumTree tree_;
  double largest_mass_;
  std::vector<Slot> slots_;  // Scratch, as are the next two.
  std::vector<float> powers_;
  std::vector<double> masses_;
};

}  // namespace fastrl::replay
