// A matrix product with a layer's bias and activation. Only for simd/variant.cpp.
//
// The right matrix is copied into panels a few vectors wide, and the left is broadcast from where
// it lies. Each result adds its terms in order of depth, so how the work is cut into tiles, or
// shared among threads, never changes a bit of it.
#pragma once

#include "dense/product.h"
#include "simd/math.h"

namespace fastrl {
namespace {

// A tile's sums, a row of the panel and one broadcast fill the 16 or 32 vector registers.
constexpr size_t kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr size_t kPanelVectors = 4;
#else
constexpr size_t kPanelVectors = 2;
#endif
constexpr size_t kPanelColumns = kPanelVectors * kLanes;

// A panel stays in the first-level cache while a band of rows passes it, and the second level
// holds the band and all the panels.
constexpr size_t kPanelDepth = 256;
constexpr size_t kBandRows = 16 * kTileRows;
constexpr size_t kPackedFloats = 32768;

constexpr size_t Least(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

Strided From(Strided matrix, size_t row, size_t column) {
  matrix.data += row * matrix.row_step + column * matrix.column_step;
  return matrix;
}

Strided Transposed(Strided matrix) { return {matrix.data, matrix.column_step, matrix.row_step}; }

// Shuffles within groups of four lanes are the cheap ones, so a transpose works on such groups.
constexpr size_t kOctetLanes = kLanes >= 8 ? 8 : 4;
using Octet = VectorOf<float, kOctetLanes>::Type;

// Four floats from a row in the low lanes, and from the row four below in the high ones, if any.
Octet LoadQuads(const float* from, [[maybe_unused]] size_t step) {
#ifdef __AVX2__
  return _mm256_loadu2_m128(from + 4 * step, from);
#else
  return Load<Quad>(from);
#endif
}

// Picks the same lanes in each group of four: 0 to 3 are of `a`, and 4 to 7 of `b`.
template <int... kLane>
Octet Pick(Octet a, Octet b) {
#ifdef __AVX2__
  return Octet{(kLane < 4 ? a : b)[kLane % 4]..., (kLane < 4 ? a : b)[kLane % 4 + 4]...};
#else
  return Octet{(kLane < 4 ? a : b)[kLane % 4]...};
#endif
}

// [kOctetLanes, 4] -> [4, kOctetLanes], within a panel.
void Transpose(const float* from, size_t step, float* to) {
  const Octet a = LoadQuads(from, step), b = LoadQuads(from + step, step);
  const Octet c = LoadQuads(from + 2 * step, step), d = LoadQuads(from + 3 * step, step);
  const Octet ab_low = Pick<0, 4, 1, 5>(a, b), ab_high = Pick<2, 6, 3, 7>(a, b);
  const Octet cd_low = Pick<0, 4, 1, 5>(c, d), cd_high = Pick<2, 6, 3, 7>(c, d);
  Store(to, Pick<0, 1, 4, 5>(ab_low, cd_low));
  Store(to + kPanelColumns, Pick<2, 3, 6, 7>(ab_low, cd_low));
  Store(to + 2 * kPanelColumns, Pick<0, 1, 4, 5>(ab_high, cd_high));
  Store(to + 3 * kPanelColumns, Pick<2, 3, 6, 7>(ab_high, cd_high));
}

// Copies [rows, columns] into rows of kPanelColumns floats, padded with zeros.
[[gnu::flatten]] void Pack(Strided from, size_t rows, size_t columns, float* panel) {
  if (columns < kPanelColumns) __builtin_memset(panel, 0, rows * kPanelColumns * sizeof(float));
  size_t whole_rows = 0, whole_columns = 0;  // The corner that vectors can do.
  if (from.column_step == 1 && columns >= kLanes) {
    whole_rows = rows, whole_columns = columns / kLanes * kLanes;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t i = 0; i < kPanelColumns; i += kLanes) {
        if (i == whole_columns) break;
        Store(panel + row * kPanelColumns + i, Load<Floats>(From(from, row, 0).data + i));
      }
    }
  } else if (from.row_step == 1) {
    whole_rows = rows / 4 * 4, whole_columns = columns / kOctetLanes * kOctetLanes;
    for (size_t column = 0; column < whole_columns; column += kOctetLanes) {
      for (size_t row = 0; row < whole_rows; row += 4) {
        Transpose(From(from, 0, column).data + row, from.column_step,
                  panel + row * kPanelColumns + column);
      }
    }
  }
  for (size_t column = whole_rows == rows ? whole_columns : 0; column < columns; ++column) {
    for (size_t row = column < whole_columns ? whole_rows : 0; row < rows; ++row) {
      panel[row * kPanelColumns + column] = *From(from, row, column).data;
    }
  }
}

// Rows of `left` times one panel, added to `start`. Rows of `start` and `out` are contiguous.
struct Strip {
  size_t rows, depth;
  Strided left;
  const float* panel;
  size_t panel_step;
  const float* start;
  size_t start_step;
  float* out;
  size_t out_step;
};

template <size_t kVectors, size_t kRows = kTileRows>
[[gnu::noinline]] void MultiplyStrip(const Strip& given, size_t first = 0) {
  const Strip strip = given;  // The compiler cannot tell that stores leave `given` alone.
  for (; first + kRows <= strip.rows; first += kRows) {
    Floats sums[kRows][kVectors];
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r) {
      const float* start = strip.start + (first + r) * strip.start_step;
      for (size_t v = 0; v < kVectors; ++v) sums[r][v] = Load<Floats>(start + v * kLanes);
    }
    const float* left = From(strip.left, first, 0).data;
    const float* panel = strip.panel;
    const float* const end = panel + strip.depth * strip.panel_step;
#pragma GCC unroll 2
    do {
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
        const float factor = left[r * strip.left.row_step];
        for (size_t v = 0; v < kVectors; ++v)
          sums[r][v] += factor * Load<Floats>(panel + v * kLanes);
      }
      left += strip.left.column_step;
      panel += strip.panel_step;
    } while (panel != end);
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r) {
      float* out = strip.out + (first + r) * strip.out_step;
      for (size_t v = 0; v < kVectors; ++v) Store(out + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (kRows > 1) {
    if (first < strip.rows) MultiplyStrip<kVectors, (kRows > 4 ? 4 : kRows / 2)>(given, first);
  }
}

// out = start + left * panel, for a band of rows. `out` is writable.
void MultiplyPanel(size_t rows, size_t depth, size_t columns, Strided left, Strided panel,
                   Strided start, Strided out) {
  alignas(64) static constexpr float kZeros[kPanelColumns] = {};
  const auto multiply = columns <= kLanes       ? MultiplyStrip<1>
                        : columns <= 2 * kLanes ? MultiplyStrip<2>
                                                : MultiplyStrip<kPanelVectors>;
  float* const results = const_cast<float*>(out.data);
  if (!start.data) start = {kZeros, 0, 1};
  const bool whole = columns == kLanes || columns == 2 * kLanes || columns == kPanelColumns;
  if (whole && out.column_step == 1 && start.column_step == 1) {
    return multiply({rows, depth, left, panel.data, panel.row_step, start.data, start.row_step,
                     results, out.row_step},
                    0);
  }
  alignas(64) float spare[kBandRows * kPanelColumns];
  Pack(start, rows, columns, spare);
  multiply(
      {rows, depth, left, panel.data, panel.row_step, spare, kPanelColumns, spare, kPanelColumns},
      0);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      results[row * out.row_step + column * out.column_step] = spare[row * kPanelColumns + column];
    }
  }
}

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

// Computes one of `parts` disjoint shares of the result. Works in under 200 KB of stack.
void Multiply(const Product& product, size_t part, size_t parts) {
  // Too few columns would leave lanes idle, so such a product is worked out transposed.
  const bool flip = product.columns <= kLanes / 2 && product.rows > product.columns;
  const Strided left = flip ? Transposed(product.right) : product.left;
  const Strided right = flip ? Transposed(product.left) : product.right;
  const auto oriented = [=](Strided matrix) { return flip ? Transposed(matrix) : matrix; };
  const Strided bias = oriented({product.bias, 0, 1});
  const Strided out = oriented({product.out, product.columns, 1});
  Range rows{0, flip ? product.columns : product.rows};
  Range columns{0, flip ? product.rows : product.columns};
  if (rows.size >= columns.size) {
    rows = Share(rows.size, 2, part, parts);
  } else {
    columns = Share(columns.size, kPanelColumns, part, parts);
  }
  const size_t row_end = rows.first + rows.size, column_end = columns.first + columns.size;

  // A copy would be read only once.
  const bool use_in_place = rows.size <= kTileRows && right.column_step == 1 && right.row_step > 0;
  alignas(64) float packed[kPackedFloats];
  const size_t room = kPackedFloats / Least(product.depth, kPanelDepth) / kPanelColumns;
  const size_t block_width = kPanelColumns * room;
  for (size_t block = columns.first; block < column_end; block += block_width) {
    const size_t width = Least(block_width, column_end - block);
    for (size_t k = 0; k < product.depth; k += kPanelDepth) {
      const size_t depth = Least(kPanelDepth, product.depth - k);
      for (size_t row = rows.first; row < row_end; row += kBandRows) {
        const size_t height = Least(kBandRows, row_end - row);
        for (size_t offset = 0; offset < width; offset += kPanelColumns) {
          const size_t column = block + offset, count = Least(kPanelColumns, width - offset);
          Strided panel = From(right, k, column);
          if (!use_in_place || count < kPanelColumns) {
            // A lone band needs each panel only once, so all can use the same memory.
            float* const copy = packed + (rows.size > kBandRows ? offset * depth : 0);
            if (row == rows.first) Pack(panel, depth, count, copy);
            panel = {copy, kPanelColumns, 1};
          }
          const Strided results = From(out, row, column);
          const Strided start = k > 0 ? results : bias.data ? From(bias, row, column) : bias;
          MultiplyPanel(height, depth, count, From(left, row, k), panel, start, results);
        }
        if (k + depth < product.depth || product.activation == Activation::kNone) continue;
        const Range band{row, height}, span{block, width};
        flip ? Finish(product, span, band) : Finish(product, band, span);
      }
    }
  }
}

}  // namespace
}  // namespace fastrl
