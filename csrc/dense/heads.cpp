#include "dense/heads.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace fastrl {
namespace {

constexpr float kLogSqrt2Pi = 0.918938533f;

// log(1 - tanh(u)²), in a form that stays exact after tanh(u) has rounded to 1.
float LogTanhSlope(float u) {
  const float distance = std::abs(u);
  return 2 * (std::numbers::ln2_v<float> - distance - std::log(1 + std::exp(-2 * distance)));
}

}  // namespace

float SampleCategorical(const float* logits, size_t size, const uint8_t* mask, const float* uniform,
                        int64_t* index) {
  if (mask && std::none_of(mask, mask + size, [](uint8_t flag) { return flag; })) mask = nullptr;
  const auto allowed = [mask](size_t i) { return !mask || mask[i]; };

  size_t choice = 0;
  while (choice + 1 < size && !allowed(choice)) ++choice;
  for (size_t i = choice + 1; i < size; ++i) {
    if (allowed(i) && logits[i] > logits[choice]) choice = i;
  }
  const float peak = logits[choice];
  const auto weight = [&](size_t i) { return allowed(i) ? std::exp(logits[i] - peak) : 0.f; };
  double total = 0;
  for (size_t i = 0; i < size; ++i) total += weight(i);

  if (uniform) {
    // Only an action with weight can take the sum past the threshold. If none does, because of
    // NaN or noise outside its range, the likeliest action stands.
    const double threshold = std::max(*uniform, 0.f) * total;
    double cumulative = 0;
    for (size_t i = 0; i < size; ++i) {
      cumulative += weight(i);
      if (cumulative > threshold) {
        choice = i;
        break;
      }
    }
  }
  *index = static_cast<int64_t>(choice);
  return logits[choice] - peak - std::log(static_cast<float>(total));
}

GaussianHead::GaussianHead(std::span<const float> log_std) : std_(log_std.size()) {
  for (size_t i = 0; i < std_.size(); ++i) {
    std_[i] = std::exp(log_std[i]);
    peak_log_density_ -= log_std[i] + kLogSqrt2Pi;
  }
}

float GaussianHead::Sample(const float* mean, const float* noise, float* action) const {
  float log_density = peak_log_density_;
  for (size_t i = 0; i < std_.size(); ++i) {
    const float z = noise ? noise[i] : 0;
    action[i] = noise ? mean[i] + std_[i] * z : mean[i];
    // The density needs only the noise, so a broken mean has to be passed on by hand.
    log_density -= std::isfinite(action[i]) ? z * z / 2 : NAN;
  }
  return log_density;
}

float SampleSquashed(const float* outputs, size_t size, float min_log_std, float max_log_std,
                     const float* noise, float* action) {
  float log_density = 0;
  for (size_t i = 0; i < size; ++i) {
    // In this order, min and max keep a NaN.
    const float log_std = std::min(std::max(outputs[size + i], min_log_std), max_log_std);
    const float z = noise ? noise[i] : 0;
    const float u = noise ? outputs[i] + std::exp(log_std) * z : outputs[i];
    action[i] = std::tanh(u);
    log_density -= z * z / 2 + log_std + kLogSqrt2Pi + LogTanhSlope(u);
  }
  return log_density;
}

}  // namespace fastrl
