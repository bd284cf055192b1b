// The loops in which a product does its multiplying. Only for simd/variant.cpp.
#pragma once

#include "dense/kernels.h"
#include "dense/panels.h"

namespace fastrl {
namespace {

// out = start + left * panel, for at most kBandRows rows. With `bf16`, `left` and `panel` hold
// pairs, and `depth` counts those.
struct Strip {
  size_t rows, depth, columns;
  Strided left, panel;
  Strided start;  // Null for zeros.
  Strided out;    // Writable.
  bool bf16;
  // ReLU and its derivative are cheaper than reading the results again, so tiles apply them.
  bool relu;
  const float* activated;  // Laid out as `out`, or null.
};

template <bool kBf16>
Floats MultiplyAdd(Floats sums, const float* factor, const float* panel) {
  if constexpr (kBf16) {
    return AddPairProducts(sums, Load<uint32_t>(factor) + Bits<Floats>{},
                           Load<Bits<Floats>>(panel));
  } else {
    return sums + *factor * Load<Floats>(panel);
  }
}

// Rows of `start` and `out` are contiguous, and kVectors long.
template <bool kBf16, size_t kVectors, size_t kRows = kTileRows>
[[gnu::noinline]] void MultiplyTiles(const Strip& given, size_t first = 0) {
  const Strip strip = given;  // The compiler cannot tell that stores leave `given` alone.
  for (; first + kRows <= strip.rows; first += kRows) {
    float* const out = const_cast<float*>(strip.out.data) + first * strip.out.row_step;
    const float* const activated = strip.activated ? strip.activated + (out - strip.out.data) : out;
    Floats sums[kRows][kVectors];
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r) {
      const float* start = strip.start.data + (first + r) * strip.start.row_step;
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) {
        sums[r][v] = Load<Floats>(start + v * kLanes);
      }
    }
    const float* left = From(strip.left, first, 0).data;
    const float* panel = strip.panel.data;
    const float* const end = panel + strip.depth * strip.panel.row_step;
#pragma GCC unroll 2
    do {
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (size_t v = 0; v < kVectors; ++v) {
          sums[r][v] =
              MultiplyAdd<kBf16>(sums[r][v], left + r * strip.left.row_step, panel + v * kLanes);
        }
      }
      left += strip.left.column_step;
      panel += strip.panel.row_step;
    } while (panel != end);
    const auto store = [&](auto finish) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (size_t v = 0; v < kVectors; ++v) {
          const size_t at = r * strip.out.row_step + v * kLanes;
          Store(out + at, finish(sums[r][v], activated + at));
        }
      }
    };
    if (!strip.relu) {
      store([](Floats x, const float*) { return x; });
    } else if (strip.activated) {
      store([](Floats x, const float* y) { return Load<Floats>(y) <= 0.f ? Floats{} : x; });
    } else {
      store([](Floats x, const float*) { return AtLeast(x, 0); });
    }
  }
  if constexpr (kRows > 1) {
    constexpr size_t kFewer = kRows > 4 ? 4 : kRows / 2;
    if (first < strip.rows) MultiplyTiles<kBf16, kVectors, kFewer>(given, first);
  }
}

template <bool kBf16>
void MultiplyWholeVectors(const Strip& strip) {
  if (strip.columns <= kLanes) return MultiplyTiles<kBf16, 1>(strip);
  if (strip.columns <= 2 * kLanes) return MultiplyTiles<kBf16, 2>(strip);
  MultiplyTiles<kBf16, kPanelVectors>(strip);
}

// Unless its columns are whole vectors that lie side by side, a strip must not ask for `relu`.
void MultiplyStrip(Strip strip) {
  alignas(64) static constexpr float kZeros[kPanelColumns] = {};
  const auto multiply = strip.bf16 ? MultiplyWholeVectors<true> : MultiplyWholeVectors<false>;
  if (!strip.start.data) strip.start = {kZeros, 0, 1};
  const size_t columns = strip.columns;
  const bool whole = columns == kLanes || columns == 2 * kLanes || columns == kPanelColumns;
  if (whole && strip.out.column_step == 1 && strip.start.column_step == 1) return multiply(strip);

  alignas(64) float spare[kBandRows * kPanelColumns];
  Pack(strip.start, strip.rows, columns, spare);
  const Strided out = strip.out;
  strip.start = strip.out = {spare, kPanelColumns, 1};
  multiply(strip);
  for (size_t row = 0; row < strip.rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      *const_cast<float*>(From(out, row, column).data) = spare[row * kPanelColumns + column];
    }
  }
}

// Four contiguous rows, each times `column`. Every row's terms are added in the same order.
Quad DotFourRows(const float* const (&rows)[4], const float* column, size_t depth) {
  Floats wide[4] = {};
  size_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    for (size_t r = 0; r < 4; ++r) wide[r] += Load<Floats>(rows[r] + k) * Load<Floats>(column + k);
  }
  Quad sums = AddNeighbours(AddNeighbours(FoldToQuad(wide[0]), FoldToQuad(wide[1])),
                            AddNeighbours(FoldToQuad(wide[2]), FoldToQuad(wide[3])));
  for (; k < depth; ++k) sums += Quad{rows[0][k], rows[1][k], rows[2][k], rows[3][k]} * column[k];
  return sums;
}

}  // namespace
}  // namespace fastrl
