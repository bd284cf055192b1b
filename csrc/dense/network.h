// The arguments of the dense kernel.
#pragma once

#include <cstddef>

namespace fastrl {

enum class Activation { kNone, kTanh, kRelu, kElu };

struct Layer {
  const float* weight;  // [outputs, inputs]
  const float* bias;    // [outputs]
  size_t inputs;
  size_t outputs;
  Activation activation;
};

struct Network {
  const Layer* layers;
  size_t depth;
  size_t max_width;  // Over the inputs and outputs of every layer.
};

// No variant takes more rows than this through the network together.
inline constexpr size_t kBlockRows = 32;

}  // namespace fastrl
