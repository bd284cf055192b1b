// The loops in which a product does its multiplying. Only for simd/variant.cpp.
#pragma once

#include "dense/live.h"
#include "simd/math.h"

namespace fastrl {
namespace {

// out = start + left * panel, for at most kBandRows rows. With `bf16`, `left` and `panel` hold
// pairs, and a step of depth takes one.
struct Strip {
  size_t rows, columns;
  Live live_rows, live_steps;  // The rows and the columns of `left`.
  Strided left, panel;
  Strided start;  // Null for zeros.
  Strided out;    // Writable.
  bool bf16;
  // ReLU and its derivative are cheaper than reading the results again, so tiles apply them.
  bool relu;
  const float* activated;  // Laid out as `out`, or null.
  // Where each row and each column of `left` lies, in place of its steps. Both or neither is null.
  const size_t *row_offsets = nullptr, *step_offsets = nullptr;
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

// The rows from `first` to `end` of `live_rows`' order. Those of `start` and `out` are contiguous,
// and kVectors long.
template <bool kBf16, bool kOffsets, size_t kVectors, size_t kRows = kTileRows>
[[gnu::noinline]] void MultiplyTiles(const Strip& given, size_t first, size_t end, size_t depth) {
  const Strip strip = given;  // The compiler cannot tell that stores leave `given` alone.
  // Two rows alone would wait for their own sums, so eight go as four and four.
  for (; first + kRows <= end && (kRows != 6 || end - first != 8); first += kRows) {
    const uint8_t* const rows = strip.live_rows.order + first;
    const float* lefts[kRows];
    Floats sums[kRows][kVectors];
#pragma GCC unroll 8
    for (size_t r = 0; r < kRows; ++r) {
      lefts[r] =
          strip.left.data + (kOffsets ? strip.row_offsets[rows[r]] : rows[r] * strip.left.row_step);
      const float* start = From(strip.start, rows[r], 0).data;
#pragma GCC unroll 4
      for (size_t v = 0; v < kVectors; ++v) sums[r][v] = Load<Floats>(start + v * kLanes);
    }
    for (size_t i = 0; i < depth; ++i) {
      const size_t k = strip.live_steps.order[i];
      const size_t column = kOffsets ? strip.step_offsets[k] : k * strip.left.column_step;
      const float* const panel = From(strip.panel, k, 0).data;
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (size_t v = 0; v < kVectors; ++v) {
          sums[r][v] = MultiplyAdd<kBf16>(sums[r][v], lefts[r] + column, panel + v * kLanes);
        }
      }
    }
    const auto store = [&](auto finish) __attribute__((always_inline)) {
#pragma GCC unroll 8
      for (size_t r = 0; r < kRows; ++r) {
        const size_t row = rows[r] * strip.out.row_step;
#pragma GCC unroll 4
        for (size_t v = 0; v < kVectors; ++v) {
          const size_t at = row + v * kLanes;
          Store(const_cast<float*>(strip.out.data) + at, finish(sums[r][v], at));
        }
      }
    };
    if (!strip.relu) {
      store([](Floats x, size_t) { return x; });
    } else if (strip.activated) {
      store(
          [&](Floats x, size_t at) { return ReluBackward(x, Load<Floats>(strip.activated + at)); });
    } else {
      store([](Floats x, size_t) { return AtLeast(x, 0); });
    }
  }
  if constexpr (kRows > 1) {
    constexpr size_t kFewer = kRows > 4 ? 4 : kRows / 2;
    if (first < end) MultiplyTiles<kBf16, kOffsets, kVectors, kFewer>(given, first, end, depth);
  }
}

template <bool kBf16, bool kOffsets>
void MultiplyWholeVectors(const Strip& strip) {
  const auto multiply = strip.columns <= kLanes ? MultiplyTiles<kBf16, kOffsets, 1>
                        : strip.columns <= 2 * kLanes
                            ? MultiplyTiles<kBf16, kOffsets, 2>
                            : MultiplyTiles<kBf16, kOffsets, kPanelVectors>;
  multiply(strip, 0, strip.live_rows.count, strip.live_steps.count);
  if (strip.live_rows.count < strip.rows) multiply(strip, strip.live_rows.count, strip.rows, 0);
}

// Unless its columns are whole vectors that lie side by side, a strip must not ask for `relu`.
void MultiplyStrip(Strip strip) {
  alignas(64) static constexpr float kZeros[kPanelColumns] = {};
  constexpr void (*kKernels[2][2])(const Strip&) = {
      {MultiplyWholeVectors<false, false>, MultiplyWholeVectors<false, true>},
      {MultiplyWholeVectors<true, false>, MultiplyWholeVectors<true, true>}};
  const auto multiply = kKernels[strip.bf16][strip.row_offsets != nullptr];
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

// kCount contiguous rows, each times `column`, over `depth`, which is whole vectors.
// With kLanes rows, lane r holds the sum of row r. All rows' terms are added in the same order.
template <size_t kCount>
[[gnu::always_inline]] inline Floats DotRows(const float* const* rows, const float* column,
                                             size_t depth) {
  const auto add_neighbours = [](Floats a, Floats b) {
    return EveryOther<0>(a, b) + EveryOther<1>(a, b);
  };
  if constexpr (kCount > 4) {
    return add_neighbours(DotRows<kCount / 2>(rows, column, depth),
                          DotRows<kCount / 2>(rows + kCount / 2, column, depth));
  } else {
    Floats sums[4] = {};
    for (size_t k = 0; k < depth; k += kLanes) {
#pragma GCC unroll 4
      for (size_t r = 0; r < 4; ++r)
        sums[r] += Load<Floats>(rows[r] + k) * Load<Floats>(column + k);
    }
    return add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
  }
}

}  // namespace
}  // namespace fastrl
