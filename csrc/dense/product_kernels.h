// A matrix product with a layer's bias and activation. Only for simd/variant.cpp.
//
// The right matrix is copied into panels a few vectors wide, and the left is broadcast from where
// it lies. The order in which a result adds its terms follows from the product's shape and steps
// alone, so how the work is shared among threads never changes a bit of it.
#pragma once

#include "dense/tiles.h"
#include "simd/math.h"

namespace fastrl {
namespace {

// Up to here, a product has too few columns to fill vectors with them.
constexpr size_t kNarrowColumns = kLanes / 2;

// Applies the activation, or its derivative, to a run of results.
[[gnu::flatten]] void FinishRun(const Product& product, size_t first, size_t size) {
  float* const out = product.out + first;
  const float* const activated = product.activated ? product.activated + first : out;
  const auto apply = [=](auto function) {
    size_t i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      Store(out + i, function(Load<Floats>(out + i), Load<Floats>(activated + i)));
    }
    if (i == size) return;
    Floats x{}, y{};
    __builtin_memcpy(&x, out + i, (size - i) * sizeof(float));
    __builtin_memcpy(&y, activated + i, (size - i) * sizeof(float));
    x = function(x, y);
    __builtin_memcpy(out + i, &x, (size - i) * sizeof(float));
  };
  const auto either = [&](auto forward, auto backward) {
    product.activated ? apply(backward) : apply(forward);
  };
  switch (product.activation) {
    case Activation::kNone:
      return;
    case Activation::kTanh:
      return either([](Floats x, Floats) { return Tanh(x); },
                    [](Floats x, Floats y) { return x * (1.f - y * y); });
    case Activation::kRelu:
      return either([](Floats x, Floats) { return AtLeast(x, 0); },
                    [](Floats x, Floats y) { return y <= 0.f ? Floats{} : x; });
    case Activation::kElu:
      return either([](Floats x, Floats) { return Elu(x); },
                    [](Floats x, Floats y) { return y <= 0.f ? x * (y + 1.f) : x; });
  }
}

struct Range {
  size_t first, size;
};

void Finish(const Product& product, Range rows, Range columns) {
  const size_t width = product.columns;
  if (columns.size == width) return FinishRun(product, rows.first * width, rows.size * width);
  for (size_t row = rows.first; row < rows.first + rows.size; ++row) {
    FinishRun(product, row * width + columns.first, columns.size);
  }
}

// Part `part` of `size` things, cut at multiples of `unit`.
Range Share(size_t size, size_t unit, size_t part, size_t parts) {
  const size_t units = RoundUp(size, unit) / unit;
  const size_t first = Least(units * part / parts * unit, size);
  return {first, Least(units * (part + 1) / parts * unit, size) - first};
}

// An output layer, as dot products along the left matrix's rows, which are contiguous.
void MultiplyNarrow(const Product& product, Range rows) {
  constexpr size_t kDepth = 512;
  alignas(64) float columns[kNarrowColumns][kDepth];
  const size_t end = rows.first + rows.size, width = product.columns;
  for (size_t k = 0; k < product.depth; k += kDepth) {
    const size_t depth = Least(kDepth, product.depth - k);
    for (size_t column = 0; column < width; ++column) {
      const Strided from = From(product.right, k, column);
      for (size_t i = 0; i < depth; ++i) columns[column][i] = from.data[i * from.row_step];
    }
    for (size_t row = rows.first; row < end; row += 4) {
      const float* lefts[4];  // Spares repeat the last row.
      for (size_t r = 0; r < 4; ++r) lefts[r] = From(product.left, Least(row + r, end - 1), k).data;
      for (size_t column = 0; column < width; ++column) {
        const Quad sums = DotFourRows(lefts, columns[column], depth);
        const float bias = product.bias ? product.bias[column] : 0;
        for (size_t r = 0; r < 4 && row + r < end; ++r) {
          float& out = product.out[(row + r) * width + column];
          out = (k > 0 ? out : bias) + sums[r];
        }
      }
    }
  }
  Finish(product, rows, {0, width});
}

// With `flip`, it works out the transpose, and `rows` and `columns` are those of that.
void MultiplyPanels(const Product& product, bool flip, Range rows, Range columns) {
  const Strided left = flip ? Transposed(product.right) : product.left;
  const Strided right = flip ? Transposed(product.left) : product.right;
  const auto oriented = [=](Strided matrix) { return flip ? Transposed(matrix) : matrix; };
  const Strided bias = oriented({product.bias, 0, 1});
  const Strided out = oriented({product.out, product.columns, 1});
  const size_t row_end = rows.first + rows.size, column_end = columns.first + columns.size;
  const bool bf16 = product.bf16;
  const auto steps = [=](size_t depth) { return bf16 ? (depth + 1) / 2 : depth; };
  const bool tiles_activate =
      product.activation == Activation::kRelu && !flip && product.columns % kPanelColumns == 0;

  // A copy would be read only once.
  const bool use_in_place =
      !bf16 && rows.size <= kTileRows && right.column_step == 1 && right.row_step > 0;
  alignas(64) float packed[kPackedFloats], paired_band[kBandRows * kPanelDepth / 2];
  const size_t room = kPackedFloats / steps(Least(product.depth, kPanelDepth)) / kPanelColumns;
  const size_t block_width = kPanelColumns * room;
  for (size_t block = columns.first; block < column_end; block += block_width) {
    const size_t width = Least(block_width, column_end - block);
    for (size_t k = 0; k < product.depth; k += kPanelDepth) {
      const size_t depth = Least(kPanelDepth, product.depth - k);
      const bool is_last = k + depth == product.depth;
      for (size_t row = rows.first; row < row_end; row += kBandRows) {
        const size_t height = Least(kBandRows, row_end - row);
        Strided band = From(left, row, k);
        if (bf16) band = RoundToPairs(band, height, depth, kBandRows, paired_band);
        Live live_rows = AllLive(height), live_steps = AllLive(steps(depth));
        uint8_t order[kMostLines];
        if (width >= kPanelColumns && band.column_step == 1) {
          live_steps = LiveColumns(band, height, steps(depth), order);
        } else if (width >= kPanelColumns && band.row_step == 1) {
          live_rows = LiveColumns(Transposed(band), steps(depth), height, order);
        }
        for (size_t offset = 0; offset < width; offset += kPanelColumns) {
          const size_t column = block + offset, count = Least(kPanelColumns, width - offset);
          Strided panel = From(right, k, column);
          if (!use_in_place || count < kPanelColumns) {
            // A lone band needs each panel only once, so all can use the same memory.
            float* const copy = packed + (rows.size > kBandRows ? offset * steps(depth) : 0);
            if (row == rows.first) (bf16 ? PackPairs : Pack)(panel, depth, count, copy);
            panel = {copy, kPanelColumns, 1};
          }
          const Strided results = From(out, row, column);
          const bool relu = tiles_activate && is_last;
          const float* activated = relu ? product.activated : nullptr;
          MultiplyStrip({height, count, live_rows, live_steps, band, panel,
                         k > 0       ? results
                         : bias.data ? From(bias, row, column)
                                     : bias,
                         results, bf16, relu,
                         activated ? activated + (results.data - out.data) : nullptr});
        }
        if (!is_last || tiles_activate || product.activation == Activation::kNone) continue;
        const Range done{row, height}, span{block, width};
        flip ? Finish(product, span, done) : Finish(product, done, span);
      }
    }
  }
}

// Computes one of `parts` disjoint shares of the result. Works in under 300 KB of stack.
void Multiply(const Product& product, size_t part, size_t parts) {
  const bool narrow = product.columns <= kNarrowColumns && product.rows > product.columns;
  if (narrow && !product.bf16 && product.left.column_step == 1 && product.depth >= kLanes) {
    return MultiplyNarrow(product, Share(product.rows, 2, part, parts));
  }
  Range rows{0, narrow ? product.columns : product.rows};
  Range columns{0, narrow ? product.rows : product.columns};
  // Threads that share out columns each copy only their own panels. That is little to gain where
  // the product is shallow, and by rows each finds its part of a batch in its own cache.
  const bool panels_share_evenly = columns.size % (parts * kPanelColumns) == 0;
  const bool by_columns =
      rows.size < columns.size ||
      (rows.size == columns.size && panels_share_evenly && product.depth >= kPanelColumns);
  if (!by_columns) {
    rows = Share(rows.size, 2, part, parts);
  } else {
    columns = Share(columns.size, kPanelColumns, part, parts);
  }
  MultiplyPanels(product, narrow, rows, columns);
}

}  // namespace
}  // namespace fastrl
