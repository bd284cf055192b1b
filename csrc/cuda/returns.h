// GAE, V-trace and n-step returns, by the rules of returns/kernels.h. Neighbouring threads take
// neighbouring environments, so every access is coalesced.
#pragma once

#include <cmath>

#include "cuda/thread.h"
#include "returns/rollout.h"

namespace fastrl::cuda {

struct Step {
  float reward;
  float bootstrap;  // A time limit keeps the next value; a termination does not.
  bool ended;
  bool valid;
};

FASTRL_HOST_DEVICE inline Step LoadStep(const Rollout& rollout, size_t i) {
  const bool terminated = rollout.terminated[i], truncated = rollout.truncated[i];
  const float next_value = rollout.next_value[i];
  return {rollout.reward[i], terminated ? 0 : next_value, terminated || truncated,
          !rollout.valid || rollout.valid[i]};
}

// V-trace (Espeholt et al. 2018, eq. 1 and remark 2), or without `kOffPolicy` GAE (Schulman et al.
// 2016, eq. 16), which is V-trace with ratios of 1. A thread sweeps one environment backwards.
template <bool kOffPolicy>
struct Advantages {
  // Steps that are loaded before the first is used, so that their latencies overlap.
  static constexpr size_t kTile = 8;

  Rollout rollout;
  Trace trace;
  Importance importance;
  float* advantage;
  float* target;

  FASTRL_HOST_DEVICE size_t threads() const { return rollout.envs; }

  FASTRL_HOST_DEVICE void operator()(size_t env) const {
    float correction = 0;  // The following step's target - value.
    for (size_t end = rollout.horizon; end > 0; end -= end < kTile ? end : kTile) {
      Step steps[kTile];
      float values[kTile], log_ratios[kTile];
      FASTRL_UNROLL
      for (size_t back = 0; back < kTile; ++back) {
        // The last tile repeats row 0 rather than branch between its loads.
        const size_t i = (back < end ? end - 1 - back : 0) * rollout.envs + env;
        steps[back] = LoadStep(rollout, i);
        values[back] = rollout.value[i];
        log_ratios[back] = kOffPolicy ? importance.log_ratio[i] : 0;
      }
      FASTRL_UNROLL
      for (size_t back = 0; back < kTile; ++back) {
        if (back >= end) break;
        const size_t i = (end - 1 - back) * rollout.envs + env;
        correction = Estimate(i, steps[back], values[back], log_ratios[back], correction);
      }
    }
  }

  FASTRL_HOST_DEVICE float Estimate(size_t i, Step step, float value, float log_ratio,
                                    float next_correction) const {
    float rho = 1, c = 1;
    if constexpr (kOffPolicy) {
      const float ratio = expf(log_ratio);
      rho = ratio > importance.max_rho ? importance.max_rho : ratio;  // fminf would hide a NaN.
      c = ratio > importance.max_c ? importance.max_c : ratio;
    }
    const float td_error = step.reward + trace.gamma * step.bootstrap - value;
    const float later = step.ended ? 0 : trace.gamma * trace.lambda * next_correction;
    const float correction = step.valid ? rho * td_error + c * later : 0;
    advantage[i] = step.valid ? rho * (td_error + later) : 0;
    target[i] = step.valid ? value + correction : 0;
    return correction;
  }
};

// A thread finds the end of one window, and sums it from there. O(n) each.
struct NStepReturns {
  Rollout rollout;
  size_t n;
  float gamma;
  float* target;

  FASTRL_HOST_DEVICE size_t threads() const { return rollout.horizon * rollout.envs; }

  FASTRL_HOST_DEVICE void operator()(size_t first) const {
    size_t at = first;
    Step last = LoadStep(rollout, at);
    if (!last.valid) {
      target[first] = 0;
      return;
    }
    for (size_t length = 1; length < n && !last.ended && at + rollout.envs < threads(); ++length) {
      const Step next = LoadStep(rollout, at + rollout.envs);
      if (!next.valid) break;
      last = next;
      at += rollout.envs;
    }
    float sum = last.reward + gamma * last.bootstrap;
    while (at != first) {
      at -= rollout.envs;
      sum = rollout.reward[at] + gamma * sum;
    }
    target[first] = sum;
  }
};

}  // namespace fastrl::cuda
