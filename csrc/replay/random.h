#pragma once

#include <cstdint>

namespace fastrl::replay {

// SplitMix64 (Steele et al. 2014). Its whole state is a counter, so it is trivial to save, and
// the stream is the same on every platform. Being constexpr lets CUDA kernels call it.
class Random {
 public:
  // Seeds are mixed first, so that related seeds do not give shifted copies of one stream.
  constexpr explicit Random(uint64_t seed) : counter_(Mix(seed)) {}

  // Uniform on [0, 1).
  constexpr double Fraction() {
    return static_cast<double>(static_cast<int64_t>(Next() >> 11)) * 0x1p-53;
  }

  // Uniform on [0, bound), with a bias below 2^-32.
  constexpr uint32_t Below(uint32_t bound) {
    return static_cast<uint32_t>((static_cast<__uint128_t>(Next()) * bound) >> 64);
  }

  constexpr void Skip(uint64_t draws) { counter_ += draws * kStride; }

  // An unrelated stream. This one does not move on.
  constexpr Random Fork() const { return Random(~counter_); }

 private:
  static constexpr uint64_t kStride = 0x9e3779b97f4a7c15;

  static constexpr uint64_t Mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  constexpr uint64_t Next() { return Mix(counter_ += kStride); }

  uint64_t counter_;
};

}  // namespace fastrl::replay
