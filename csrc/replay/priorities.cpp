#include "replay/priorities.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "replay/errors.h"
#include "replay/power.h"

namespace fastrl::replay {
namespace {

constexpr double kLargestPriority = std::numeric_limits<float>::max();

}  // namespace

Priorities::Priorities(PriorityConfig config, uint32_t capacity)
    : config_(config), tree_(capacity) {
  float first_mass = 1 + config.eps;
  RaiseToPower({&first_mass, 1}, config.alpha);
  largest_mass_ = first_mass;
  if (!SumTree::IsValidLeaf(largest_mass_)) Refuse("(1 + eps) ** alpha overflows float32");
}

void Priorities::Admit(const TransitionRing& ring) {
  masses_.clear();
  for (const Slot slot : ring.changes()) {
    masses_.push_back(ring.row(slot).is_drawable() ? largest_mass_ : 0);
  }
  tree_.Update(ring.changes(), masses_);
}

void Priorities::Update(const TransitionRing& ring, std::span<const int64_t> ids,
                        std::span<const double> priorities) {
  powers_.resize(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!(priorities[i] >= 0 && priorities[i] <= kLargestPriority)) {  // NaN fails both.
      Refuse("priorities[", i, "] is ", priorities[i], "; expected a finite float32 >= 0");
    }
    powers_[i] = static_cast<float>(priorities[i]) + config_.eps;
  }
  RaiseToPower(powers_, config_.alpha);

  slots_.resize(ids.size());
  masses_.resize(ids.size());
  size_t kept = 0;
  double largest_mass = largest_mass_;
  for (size_t i = 0; i < ids.size(); ++i) {
    const double mass = powers_[i];
    if (!std::isfinite(mass)) {
      Refuse("priorities[", i, "] is ", priorities[i],
             ", which overflows at alpha=", config_.alpha);
    }
    if (ids[i] < 0 || ids[i] >= ring.added()) {
      Refuse("ids[", i, "] is ", ids[i], "; expected an id from sample(), 0 to ", ring.added() - 1);
    }
    const Slot slot = ring.SlotOf(ids[i]);
    if (slot == kNoSlot) continue;
    if (ring.n_step() > 1 && ring.row(slot).pending) {
      Refuse("ids[", i, "] is ", ids[i], ", whose n-step window is not complete; expected an id ",
             "from sample()");
    }
    slots_[kept] = slot;
    masses_[kept++] = mass;
    largest_mass = std::max(largest_mass, mass);
  }
  largest_mass_ = largest_mass;
  tree_.Update({slots_.data(), kept}, masses_);
}

void Priorities::Draw(Random& random, float beta, std::span<Slot> slots, float* weights) {
  if (tree_.total() == 0) Refuse("cannot sample: every priority is zero; use eps > 0");
  const double share = tree_.total() / static_cast<double>(slots.size());
  masses_.resize(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    masses_[i] = (static_cast<double>(i) + random.Fraction()) * share;
  }
  tree_.Find(masses_, slots);

  // (N P(i))^-beta over its largest value in the batch: N and the total cancel.
  const double* mass = tree_.leaves();
  double smallest = SumTree::kLargestLeaf;
  for (const Slot slot : slots) smallest = std::min(smallest, mass[slot]);
  powers_.resize(slots.size());
  for (size_t i = 0; i < slots.size(); ++i)
    powers_[i] = static_cast<float>(smallest / mass[slots[i]]);
  RaiseToPower(powers_, beta);
  std::ranges::copy(powers_, weights);
}

void Priorities::Save(const TransitionRing& ring, const Writer& write) const {
  write(&largest_mass_, sizeof largest_mass_);
  write(tree_.leaves(), ring.size() * sizeof(double));
}

void Priorities::Load(const TransitionRing& ring, const Reader& read) {
  read(&largest_mass_, sizeof largest_mass_);
  RequireIntact(SumTree::IsValidLeaf(largest_mass_), "priority");
  constexpr size_t kBlock = 1 << 16;
  for (size_t first = 0; first < ring.size(); first += kBlock) {
    slots_.resize(std::min(kBlock, ring.size() - first));
    masses_.resize(slots_.size());
    std::iota(slots_.begin(), slots_.end(), static_cast<Slot>(first));
    read(masses_.data(), masses_.size() * sizeof(double));
    for (size_t i = 0; i < slots_.size(); ++i) {
      const bool pending = ring.row(slots_[i]).pending;
      RequireIntact(pending ? masses_[i] == 0 : SumTree::IsValidLeaf(masses_[i]), "priority");
    }
    tree_.Update(slots_, masses_);
  }
}

}  // namespace fastrl::replay
