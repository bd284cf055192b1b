// An actor's network: raw observations in, the last layer's outputs out.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "dense/network.h"
#include "stats/numeric.h"

namespace fastrl {

// An input column that becomes a one-hot of `x - start` among `size`.
struct Category {
  size_t size;
  int64_t start;
};

// How the joined input columns become the first layer's inputs: numbers first, then categories.
struct Encoding {
  size_t numbers = 0;
  const float* mean = nullptr;  // [numbers]. When null, numbers pass as they are.
  const float* scale = nullptr;
  float limit = 0;
  std::vector<Category> categories;
};

// Owns none of the arrays, and reads them afresh on each call. Calls may run concurrently.
class Mlp {
 public:
  // Needs at least one layer, each as wide as the one before it, or the encoding, makes it.
  Mlp(std::vector<Layer> layers, Encoding encoding);

  size_t input_columns() const { return encoding_.numbers + encoding_.categories.size(); }
  size_t outputs() const { return layers_.back().outputs; }

  // Calls `consume(row, outputs)` for each row in turn. `inputs` must agree in their rows and have
  // input_columns() in all. Memory use depends on the network's width, not on the number of rows.
  template <class Consumer>
  void Run(std::span<const NumericMatrix> inputs, Consumer consume) const {
    const size_t rows = inputs.front().rows;
    for (size_t first = 0; first < rows; first += kBlockRows) {
      const size_t count = rows - first < kBlockRows ? rows - first : kBlockRows;
      const float* block = RunBlock(inputs, first, count);
      for (size_t i = 0; i < count; ++i) consume(first + i, block + i * outputs());
    }
  }

 private:
  // Gives [count, outputs()], which lasts until this thread's next call.
  const float* RunBlock(std::span<const NumericMatrix> inputs, size_t first, size_t count) const;

  std::vector<Layer> layers_;
  Encoding encoding_;
  size_t max_width_;
};

}  // namespace fastrl
