// The arguments of the return kernels. Arrays are row-major [horizon, envs] unless noted.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastrl {

struct Rollout {
  size_t horizon;
  size_t envs;
  const float* reward;
  const float* value;       // n-step returns do not read it.
  const float* next_value;  // Of the observation that the step led to.
  const uint8_t* terminated;
  const uint8_t* truncated;
  const uint8_t* valid;  // Null when every row is a transition.
};

struct Trace {
  float gamma;
  float lambda;
};

struct Importance {
  const float* log_ratio;  // Target policy over behaviour policy.
  float max_rho;
  float max_c;
};

// These overlap neither the inputs nor each other.
struct Estimates {
  float* advantage;  // n-step returns do not write it.
  float* target;
  float* scratch;  // [envs]
};

}  // namespace fastrl
