// Turns one row of network outputs into an action. Each function returns the action's
// log-probability, which is NaN if an output that matters is. Null noise gives the mode.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fastrl {

// Makes one choice among `size` >= 1 logits. `uniform` points to one number in [0, 1).
// `index` is in range and allowed, whatever the logits and noise. A `mask` that is null, or allows
// nothing, allows everything.
float SampleCategorical(const float* logits, size_t size, const uint8_t* mask, const float* uniform,
                        int64_t* index);

// Independent normal distributions whose deviations are the same for every row.
class GaussianHead {
 public:
  explicit GaussianHead(std::span<const float> log_std);

  float Sample(const float* mean, const float* noise, float* action) const;

 private:
  std::vector<float> std_;
  float peak_log_density_ = 0;
};

// `outputs` holds `size` means, then `size` log-deviations. The action is the tanh of the sample.
float SampleSquashed(const float* outputs, size_t size, float min_log_std, float max_log_std,
                     const float* noise, float* action);

}  // namespace fastrl
