#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "cuda/priorities.h"
#include "cuda/returns.h"
#include "cuda/ring.h"
#include "cuda/sampling.h"
#include "cuda/sum_tree.h"

namespace fastrl::cuda {

using AnyKernel = std::variant<Advantages<false>, Advantages<true>, NStepReturns, SetFill, Insert,
                               SumAncestors, SumLevel, Admit, ClaimLeaves, WriteLeaves,
                               ReportFirstBad, BeginDraw, DrawIds, ScoreWindows, Gather>;

// Runs kernels one after another.
class Queue {
 public:
  virtual ~Queue() = default;
  virtual void Run(const AnyKernel& kernel) = 0;
};

// A stream of the current device. Run neither allocates nor waits, so a CUDA graph can capture it.
class Stream final : public Queue {
 public:
  explicit Stream(uintptr_t handle) : handle_(handle) {}
  void Run(const AnyKernel& kernel) override;  // Throws std::runtime_error.

 private:
  uintptr_t handle_;
};

// Loads every kernel onto the current device, so that no first launch has to during a capture.
// Returns CUDA's reason if that fails, and otherwise nothing.
std::string LoadKernels();

// Runs each thread of a kernel's grid on the host, over host memory. The order is forwards,
// backwards or shuffled, by chance, so that a result that depends on it shows. Not thread-safe.
class Emulator final : public Queue {
 public:
  explicit Emulator(uint64_t seed) : random_(seed) {}
  void Run(const AnyKernel& kernel) override;

 private:
  replay::Random random_;
};

}  // namespace fastrl::cuda
