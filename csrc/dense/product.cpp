// The one symbol that compiled updates need from this library. fastrl/engine/shim.h declares it
// too; change its name along with its arguments, so that the two cannot disagree in silence.
#include "dense/product.h"

#include <cstdint>

#include "simd/dispatch.h"

// See Product. `sizes` is rows, depth and columns; the steps are a row's and a column's.
// Threads may call it at once, each for its own part.
extern "C" [[gnu::visibility("default")]] void fastrl_multiply(
    const int64_t* sizes, const float* left, const int64_t* left_steps, const float* right,
    const int64_t* right_steps, const float* bias, const float* activated, int activation,
    float* out, int part, int parts) {
  using namespace fastrl;
  const Product product{size_t(sizes[0]),
                        size_t(sizes[1]),
                        size_t(sizes[2]),
                        {left, size_t(left_steps[0]), size_t(left_steps[1])},
                        {right, size_t(right_steps[0]), size_t(right_steps[1])},
                        bias,
                        activated,
                        Activation(activation),
                        out};
  ActiveVariant().multiply(product, part, parts);
}
