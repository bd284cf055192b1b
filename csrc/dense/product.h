// The arguments of the matrix product that compiled updates call.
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
};

}  // namespace fastrl
