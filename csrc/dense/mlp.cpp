#include "dense/mlp.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "simd/dispatch.h"

namespace fastrl {
namespace {

// This thread's working memory, which starts on a cache line.
float* Scratch(size_t floats) {
  constexpr size_t kLine = 64;
  thread_local std::vector<float> storage;
  storage.resize(std::max(storage.size(), floats + kLine / sizeof(float)));
  void* start = storage.data();
  size_t space = storage.size() * sizeof(float);
  return static_cast<float*>(std::align(kLine, floats * sizeof(float), start, space));
}

void WriteOneHot(const Category& category, double x, float* out) {
  std::fill_n(out, category.size, std::isnan(x) ? NAN : 0.f);
  const double index = x - static_cast<double>(category.start);
  if (index >= 0 && index < static_cast<double>(category.size)) out[static_cast<size_t>(index)] = 1;
}

// Writes rows [first, first + count) of the joined inputs to `out`, [count, width].
void Encode(const Encoding& encoding, std::span<const NumericMatrix> inputs, size_t first,
            size_t count, size_t width, float* out) {
  size_t written = 0;
  auto category = encoding.categories.begin();
  for (const NumericMatrix& input : inputs) {
    const size_t columns = input.columns;
    const size_t numbers =
        std::min(columns, encoding.numbers - std::min(written, encoding.numbers));
    input.Visit([&](const auto* data) {
      data += first * columns;
      for (size_t row = 0; row < count; ++row) {
        std::copy_n(data + row * columns, numbers, out + row * width + written);
      }
      written += numbers;
      for (size_t i = numbers; i < columns; ++i, ++category) {
        for (size_t row = 0; row < count; ++row) {
          WriteOneHot(*category, data[row * columns + i], out + row * width + written);
        }
        written += category->size;
      }
    });
  }
  if (!encoding.mean) return;
  const float limit = encoding.limit;
  for (float* row = out; row < out + count * width; row += width) {
    for (size_t i = 0; i < encoding.numbers; ++i) {
      // In this order, min and max keep a NaN.
      row[i] = std::min(std::max((row[i] - encoding.mean[i]) * encoding.scale[i], -limit), limit);
    }
  }
}

}  // namespace

Mlp::Mlp(std::vector<Layer> layers, Encoding encoding)
    : layers_(std::move(layers)), encoding_(std::move(encoding)), max_width_(layers_[0].inputs) {
  for (const Layer& layer : layers_) max_width_ = std::max(max_width_, layer.outputs);
}

const float* Mlp::RunBlock(std::span<const NumericMatrix> inputs, size_t first,
                           size_t count) const {
  const size_t block = kBlockRows * max_width_;
  float* encoded = Scratch(4 * block);
  float* results = encoded + block;
  Encode(encoding_, inputs, first, count, layers_[0].inputs, encoded);
  ActiveVariant().forward({layers_.data(), layers_.size(), max_width_}, encoded, count, results,
                          results + block);
  return results;
}

}  // namespace fastrl
