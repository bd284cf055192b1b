// The arguments of the matrix products that compiled updates call.
#pragma once

#include <cstddef>

#include "dense/network.h"

namespace fastrl {

// Steps count floats. A step of 0 repeats a row or a column.
struct Strided {
  const float* data;
  size_t row_step;
  size_t column_step;
};

// out = activation(left * right + bias): a layer's forward pass.
// With `activated`, out = (left * right + bias) * activation'(activated): its backward pass, where
// the derivative is worked out from the activation's own result.
struct Product {
  size_t rows, depth, columns;  // None is 0.
  Strided left;                 // [rows, depth]
  Strided right;                // [depth, columns]
  const float* bias;            // [columns], or null.
  const float* activated;       // [rows, columns], or null.
  Activation activation;
  float* out;  // [rows, columns]. Overlaps nothing above.
  bool bf16;   // Rounds `left` and `right` to bfloat16. The sums and the rest stay in float.
};

// The gradient of a convolution's weights and bias, where it has a square window, a square stride
// and no padding. Each part sums over its share of the batch, and the caller adds the parts up.
struct FilterGradient {
  size_t batch, height, width, channels;  // Of `images`.
  size_t filters, window, stride;
  const void* images;    // [batch, height, width, channels]
  const void* gradient;  // [batch, windows down, windows across, filters]
  bool bf16;             // Whether those two hold bfloat16 rather than float.
  float* out;  // [parts, window * window * channels + 1, filters]; the bias's row is last.
};

}  // namespace fastrl
