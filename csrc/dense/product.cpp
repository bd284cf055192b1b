// The symbols that compiled updates need from this library. fastrl/engine/shim.h declares them too;
// change a name along with its arguments, so that the two cannot disagree in silence.
//
// Threads may call each at once, every one for its own part.
#include "dense/product.h"

#include <cstdint>

#include "simd/dispatch.h"

#define FASTRL_EXPORT extern "C" [[gnu::visibility("default")]]

// See Product. `sizes` is rows, depth and columns; the steps are a row's and a column's.
FASTRL_EXPORT void fastrl_product(const int64_t* sizes, const float* left,
                                  const int64_t* left_steps, const float* right,
                                  const int64_t* right_steps, const float* bias,
                                  const float* activated, int activation, bool bf16, float* out,
                                  int part, int parts) {
  using namespace fastrl;
  const Product product{size_t(sizes[0]),
                        size_t(sizes[1]),
                        size_t(sizes[2]),
                        {left, size_t(left_steps[0]), size_t(left_steps[1])},
                        {right, size_t(right_steps[0]), size_t(right_steps[1])},
                        bias,
                        activated,
                        Activation(activation),
                        out,
                        bf16};
  ActiveVariant().multiply(product, part, parts);
}

// See FilterGradient. `sizes` are its first seven members.
FASTRL_EXPORT void fastrl_filter_gradient(const int64_t* sizes, const void* images,
                                          const void* gradient, bool bf16, float* out, int part,
                                          int parts) {
  using namespace fastrl;
  const auto size = [=](int i) { return size_t(sizes[i]); };
  const FilterGradient task{size(0), size(1), size(2),  size(3), size(4), size(5),
                            size(6), images,  gradient, bf16,    out};
  ActiveVariant().filter_gradient(task, part, parts);
}
