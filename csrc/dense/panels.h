// Copies of a product's operands, laid out for the tiles. Only for simd/variant.cpp.
#pragma once

#include "dense/product.h"
#include "simd/bf16.h"

namespace fastrl {
namespace {

// A tile's sums, a row of the panel and one broadcast fill the 16 or 32 vector registers.
constexpr size_t kTileRows = 6;
#if FASTRL_LANES == 16 || defined(__aarch64__)
constexpr size_t kPanelVectors = 4;
#else
constexpr size_t kPanelVectors = 2;
#endif
constexpr size_t kPanelColumns = kPanelVectors * kLanes;

// A band of rows and this much of panels stay in the second-level cache. Panels shallow enough for
// the first level measure slower, as the sums are then stored and loaded more often.
constexpr size_t kPanelDepth = 256;
constexpr size_t kBandRows = 22 * kTileRows;
constexpr size_t kPackedFloats = 32768;

constexpr size_t Least(size_t a, size_t b) { return a < b ? a : b; }
constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

Strided From(Strided matrix, size_t row, size_t column) {
  matrix.data += row * matrix.row_step + column * matrix.column_step;
  return matrix;
}

Strided Transposed(Strided matrix) { return {matrix.data, matrix.column_step, matrix.row_step}; }

// The first `count` values of a matrix's first column, which are at most a vector.
Floats LoadColumn(Strided from, size_t count) {
  if (from.row_step == 0) return Broadcast<Floats>(*from.data);
  if (from.row_step == 1 && count == kLanes) return Load<Floats>(from.data);
  float values[kLanes] = {};
  for (size_t row = 0; row < count; ++row) values[row] = *From(from, row, 0).data;
  return Load<Floats>(values);
}

void StoreColumn(Strided to, size_t count, Floats values) {
  float* const data = const_cast<float*>(to.data);
  if (to.row_step == 1 && count == kLanes) return Store(data, values);
  for (size_t row = 0; row < count; ++row) data[row * to.row_step] = values[row];
}

// [kLanes, kLanes], into a panel. It pays where one instruction picks any lanes of two vectors.
constexpr bool kTransposesSquares = kLanes == 16;
void TransposeSquare(const float* from, size_t step, float* to) {
  Floats rows[kLanes], next[kLanes];
#pragma GCC unroll 16
  for (size_t r = 0; r < kLanes; ++r) rows[r] = Load<Floats>(from + r * step);
#pragma GCC unroll 4
  for (size_t round = 0; round < __builtin_ctz(kLanes); ++round) {
#pragma GCC unroll 8
    for (size_t r = 0; r < kLanes / 2; ++r) {
      next[r] = EveryOther<0>(rows[2 * r], rows[2 * r + 1]);
      next[r + kLanes / 2] = EveryOther<1>(rows[2 * r], rows[2 * r + 1]);
    }
#pragma GCC unroll 16
    for (size_t r = 0; r < kLanes; ++r) rows[r] = next[r];
  }
#pragma GCC unroll 16
  for (size_t r = 0; r < kLanes; ++r) Store(to + r * kPanelColumns, rows[r]);
}

// Shuffles within groups of four lanes are the cheap ones, so a transpose works on such groups.
constexpr size_t kOctetLanes = kLanes >= 8 ? 8 : 4;
using Octet = VectorOf<float, kOctetLanes>::Type;

// Four floats from a row in the low lanes, and from the row four below in the high ones, if any.
Octet LoadQuads(const float* from, [[maybe_unused]] size_t step) {
#if FASTRL_LANES >= 8
  return _mm256_loadu2_m128(from + 4 * step, from);
#else
  return Load<Quad>(from);
#endif
}

// Picks the same lanes in each group of four: 0 to 3 are of `a`, and 4 to 7 of `b`.
template <int... kLane>
Octet Pick(Octet a, Octet b) {
#if FASTRL_LANES >= 8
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
  } else if (from.row_step == 1 && kTransposesSquares && (rows | columns) % kLanes == 0) {
    whole_rows = rows, whole_columns = columns;
    for (size_t column = 0; column < columns; column += kLanes) {
      for (size_t row = 0; row < rows; row += kLanes) {
        TransposeSquare(From(from, row, column).data, from.column_step,
                        panel + row * kPanelColumns + column);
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

// Rounds [rows, depth] to [rows, depth / 2] pairs, with a zero after an odd depth. The copy lies
// the way that the original does; if that is column by column, they are `height` apart.
[[gnu::flatten]] Strided RoundToPairs(Strided from, size_t rows, size_t depth, size_t height,
                                      float* to) {
  const size_t pairs = (depth + 1) / 2;
  const Strided copy = from.row_step == 1 ? Strided{to, 1, height} : Strided{to, pairs, 1};
  size_t whole_rows = 0, whole_pairs = 0;  // The corner that vectors can do.
  if (from.row_step == 1) {
    whole_rows = rows / kLanes * kLanes, whole_pairs = depth / 2;
    for (size_t pair = 0; pair < whole_pairs; ++pair) {
      const float *even = From(from, 0, 2 * pair).data, *odd = even + from.column_step;
      for (size_t i = 0; i < whole_rows; i += kLanes) {
        Store(to + pair * height + i, PairLanes(Load<Floats>(even + i), Load<Floats>(odd + i)));
      }
    }
  } else if (from.column_step == 1) {
    whole_rows = rows, whole_pairs = depth / 2 / kLanes * kLanes;
    for (size_t row = 0; row < rows; ++row) {
      for (size_t i = 0; i < whole_pairs; i += kLanes) {
        Store(to + row * pairs + i, PairNeighbours(From(from, row, 2 * i).data));
      }
    }
  }
  for (size_t row = whole_pairs == pairs ? whole_rows : 0; row < rows; ++row) {
    for (size_t pair = row < whole_rows ? whole_pairs : 0; pair < pairs; ++pair) {
      const float odd = 2 * pair + 1 < depth ? *From(from, row, 2 * pair + 1).data : 0;
      Store(to + row * copy.row_step + pair * copy.column_step,
            Pair(*From(from, row, 2 * pair).data, odd));
    }
  }
  return copy;
}

// As Pack, but each row of the panel holds two of `from`, as pairs.
[[gnu::noinline]] void PackPairs(Strided from, size_t rows, size_t columns, float* panel) {
  if (from.column_step == 1 && columns == kPanelColumns) {
    RoundToPairs(Transposed(from), columns, rows, kPanelColumns, panel);
    return;
  }
  alignas(64) float spare[kPanelDepth / 2 * kPanelColumns];
  const Strided pairs = RoundToPairs(Transposed(from), columns, rows, kPanelColumns, spare);
  Pack(Transposed(pairs), (rows + 1) / 2, columns, panel);
}

}  // namespace
}  // namespace fastrl
