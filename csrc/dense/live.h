// Finds the parts of a product's left matrix that are all zeros. Only for simd/variant.cpp.
//
// A ReLU that is off for a whole batch leaves such a column in its results and their gradients, and
// half the units of a critic's last layer often are. Skipping one changes no sum, as long as the
// other matrix is finite.
#pragma once

#include "dense/panels.h"

namespace fastrl {
namespace {

// Rows or columns: the first `count` of `order` hold more than zeros, and are ascending.
struct Live {
  const uint8_t* order;
  size_t count;
};

constexpr size_t kMostLines = 256;
static_assert(kPanelDepth <= kMostLines && kBandRows <= kMostLines);

Live AllLive(size_t count) {
  static constexpr struct Ascending {
    uint8_t order[kMostLines];
    constexpr Ascending() : order() {
      for (size_t i = 0; i < kMostLines; ++i) order[i] = uint8_t(i);
    }
  } kAscending;
  return {kAscending.order, count};
}

// Of a matrix whose rows are contiguous. Columns past the last whole vector count as live.
Live LiveColumns(Strided matrix, size_t rows, size_t columns, uint8_t* order) {
  constexpr size_t kGlance = 4;  // Rows that are enough to tell a matrix without zeros.
  alignas(64) uint32_t seen[kMostLines];
  const size_t whole = columns / kLanes * kLanes;
  const auto look = [&](size_t first, size_t end) {
    uint32_t unseen = 0;
    for (size_t i = 0; i < whole; i += kLanes) {
      Bits<Floats> bits = first ? Load<Bits<Floats>>(seen + i) : Bits<Floats>{};
      for (size_t row = first; row < end; ++row)
        bits |= Load<Bits<Floats>>(From(matrix, row, 0).data + i);
      __builtin_memcpy(seen + i, &bits, sizeof(bits));
    }
    for (size_t i = 0; i < whole; ++i) unseen |= !seen[i];
    return unseen;
  };
  // In blocks of rows, since going down a whole column at once would defeat the cache.
  for (size_t row = 0, end; row < rows; row = end) {
    end = Least(row + (row ? 4 * kGlance : kGlance), rows);
    if (!look(row, end)) return AllLive(columns);
  }
  size_t live = 0, dead = columns;
  for (size_t i = 0; i < columns; ++i) {
    const bool is_live = i >= whole || seen[i];
    order[live] = order[dead - 1] = uint8_t(i);  // One of the two is overwritten later.
    live += is_live, dead -= !is_live;
  }
  return {order, live};
}

// Of these rows of a panel, which hold floats or pairs of bfloat16 numbers.
bool IsFinite(Strided panel, const uint8_t* rows, size_t count, bool bf16,
              size_t vectors = kPanelVectors) {
  // Adding 1 to an exponent of all ones carries into the place of the sign.
  const uint32_t exponents = bf16 ? 0x7f807f80 : 0x7f800000, ones = bf16 ? 0x800080 : 0x800000;
  Bits<Floats> carries{};
  for (size_t i = 0; i < count; ++i) {
    for (size_t v = 0; v < vectors; ++v) {
      carries |= (Load<Bits<Floats>>(From(panel, rows[i], v * kLanes).data) & exponents) + ones;
    }
  }
  uint32_t any = 0;
  for (size_t lane = 0; lane < kLanes; ++lane) any |= carries[lane];
  return !(any & 0x80008000);
}

}  // namespace
}  // namespace fastrl
