// A matrix product with a layer's bias and activation. Only for simd/variant.cpp.
//
// The right matrix is copied into panels a few vectors wide, and the left is broadcast from where
// it lies. The order in which a result adds its terms follows from the product's shape and steps
// alone, so how the work is shared among threads never changes a bit of it.
#pragma once

#include "dense/tiles.h"

namespace fastrl {
namespace {

// Up to here, a product has too few columns to fill vectors with them.
constexpr size_t kNarrowColumns = kLanes / 2;

// Up to this many multiplications, plain loops are done before panels would be ready.
constexpr size_t kTinyProduct = 256;

// The same product, with its result's rows and columns swapped.
Product Transposed(const Product& p) {
  return {
      p.columns,           p.depth,           p.rows,      Transposed(p.right), Transposed(p.left),
      Transposed(p.start), Transposed(p.out), p.activated, p.activation,        p.bf16};
}

// Applies the activation, or its derivative, to a run of results.
[[gnu::flatten]] void FinishRun(const Product& product, size_t first, size_t size) {
  float* const out = const_cast<float*>(product.out.data) + first;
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
                    [](Floats x, Floats y) { return TanhBackward(x, y); });
    case Activation::kRelu:
      return either([](Floats x, Floats) { return AtLeast(x, 0); },
                    [](Floats x, Floats y) { return ReluBackward(x, y); });
    case Activation::kElu:
      return either([](Floats x, Floats) { return Elu(x); },
                    [](Floats x, Floats y) { return EluBackward(x, y); });
  }
}

struct Range {
  size_t first, size;
};

void Finish(const Product& product, Range rows, Range columns) {
  if (product.activation == Activation::kNone) return;
  const bool by_rows = product.out.column_step == 1;
  const Range lines = by_rows ? rows : columns, run = by_rows ? columns : rows;
  const size_t step = by_rows ? product.out.row_step : product.out.column_step;
  if (run.size == step)
    return FinishRun(product, lines.first * step + run.first, lines.size * step);
  for (size_t line = lines.first; line < lines.first + lines.size; ++line) {
    FinishRun(product, line * step + run.first, run.size);
  }
}

// Part `part` of `size` things, cut at multiples of `unit`.
Range Share(size_t size, size_t unit, size_t part, size_t parts) {
  if (parts == 1) return {0, size};
  const size_t units = RoundUp(size, unit) / unit;
  const size_t first = Least(units * part / parts * unit, size);
  return {first, Least(units * (part + 1) / parts * unit, size) - first};
}

// Such as one head of attention over a few tokens.
[[gnu::flatten]] void MultiplyTiny(const Product& given, Range rows) {
  const Product product = given;  // The compiler cannot tell that stores leave `given` alone.
  const bool fits_vectors = product.right.column_step == 1 && product.out.column_step == 1 &&
                            (!product.start.data || product.start.column_step == 1);
  for (size_t row = rows.first; row < rows.first + rows.size; ++row) {
    const auto multiply = [&]<class V>(V sum, size_t column) {
      if (product.start.data) sum = Load<V>(From(product.start, row, column).data);
      for (size_t k = 0; k < product.depth; ++k) {
        sum += *From(product.left, row, k).data * Load<V>(From(product.right, k, column).data);
      }
      Store(const_cast<float*>(From(product.out, row, column).data), sum);
    };
    if (fits_vectors) {
      ForEachChunkBackwards(product.columns, multiply);
    } else {
      for (size_t column = 0; column < product.columns; ++column) multiply(0.f, column);
    }
  }
  Finish(given, rows, {0, product.columns});
}

bool SuitsDotProducts(const Product& product) {
  return product.columns <= kNarrowColumns && product.left.column_step == 1 && !product.bf16 &&
         product.depth >= kLanes;
}

// Dot products along the left matrix's rows: an output layer or, transposed, acting in a few envs.
[[gnu::flatten]] void MultiplyNarrow(const Product& given, Range rows) {
  constexpr size_t kDepth = 512;
  const Product product = given;
  const size_t end = rows.first + rows.size, width = product.columns;
  alignas(64) float copies[kNarrowColumns][kDepth];
  const float* columns[kNarrowColumns];
  for (size_t k = 0; k < product.depth; k += kDepth) {
    const size_t depth = Least(kDepth, product.depth - k);
    for (size_t column = 0; column < width; ++column) {
      const Strided from = From(product.right, k, column);
      columns[column] = from.row_step == 1 ? from.data : copies[column];
      if (from.row_step == 1) continue;
      for (size_t i = 0; i < depth; ++i) copies[column][i] = from.data[i * from.row_step];
    }
    const Strided start = k > 0 ? product.out : product.start;
    const size_t whole = depth / kLanes * kLanes;
    for (size_t row = rows.first; row < end; row += kLanes) {
      const size_t count = Least(kLanes, end - row);
      const float* lefts[kLanes];  // Spares repeat the last row.
      for (size_t r = 0; r < kLanes; ++r) {
        lefts[r] = From(product.left, row + Least(r, count - 1), k).data;
      }
      for (size_t column = 0; column < width; ++column) {
        Floats sums = DotRows<kLanes>(lefts, columns[column], whole);
        for (size_t i = whole; i < depth; ++i) {
          sums += LoadColumn(From(product.left, row, k + i), count) * columns[column][i];
        }
        if (start.data) sums += LoadColumn(From(start, row, column), count);
        StoreColumn(From(product.out, row, column), count, sums);
      }
    }
  }
  Finish(given, rows, {0, width});
}

void MultiplyPanels(const Product& product, Range rows, Range columns) {
  const Strided left = product.left, right = product.right, start = product.start;
  const Strided out = product.out;
  const size_t row_end = rows.first + rows.size, column_end = columns.first + columns.size;
  const bool bf16 = product.bf16;
  const auto steps = [=](size_t depth) { return bf16 ? (depth + 1) / 2 : depth; };
  const bool tiles_activate = product.activation == Activation::kRelu && out.column_step == 1 &&
                              (!start.data || start.column_step == 1) &&
                              product.columns % kPanelColumns == 0;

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
          // A dead row meets all of the panel, and a dead step only its own row of it.
          const size_t unmet = live_rows.count < height ? 0 : live_steps.count;
          const bool skips = unmet < steps(depth) &&
                             IsFinite(panel, live_steps.order + unmet, steps(depth) - unmet, bf16);
          MultiplyStrip({height, count, skips ? live_rows : AllLive(height),
                         skips ? live_steps : AllLive(steps(depth)), band, panel,
                         k > 0        ? results
                         : start.data ? From(start, row, column)
                                      : start,
                         results, bf16, relu,
                         activated ? activated + (results.data - out.data) : nullptr});
        }
        if (is_last && !tiles_activate) Finish(product, {row, height}, {block, width});
      }
    }
  }
}

// As many columns as tiles work on for these.
size_t Padded(size_t columns) {
  return RoundUp(columns, columns <= 2 * kLanes ? kLanes : kPanelColumns);
}

// Vectors run along the columns, so there should be many, and they should lie side by side.
bool IsBetterTransposed(const Product& product) {
  if (product.columns <= kNarrowColumns) return product.rows > product.columns;
  // The gradient of a first layer's weights may have, say, 17 columns, which would count as 32.
  const bool saves_padding =
      product.left.row_step == 1 && product.depth >= kPanelColumns &&
      product.activation == Activation::kNone &&
      4 * Padded(product.rows) * product.columns < 3 * Padded(product.columns) * product.rows;
  const bool lies_by_columns = product.out.row_step == 1 && product.out.column_step != 1;
  return saves_padding ||
         (lies_by_columns && (product.left.row_step == 1 || product.columns > kPanelColumns));
}

// Computes one of `parts` disjoint shares of the result. Works in under 300 KB of stack.
void Multiply(const Product& given, size_t part, size_t parts) {
  if (given.rows * given.depth * given.columns <= kTinyProduct && !given.bf16) {
    return MultiplyTiny(given, Share(given.rows, 1, part, parts));
  }
  const Product transposed = Transposed(given);
  if (given.rows > given.columns && SuitsDotProducts(given)) {
    return MultiplyNarrow(given, Share(given.rows, kLanes, part, parts));
  }
  if (SuitsDotProducts(transposed)) {
    return MultiplyNarrow(transposed, Share(transposed.rows, kLanes, part, parts));
  }
  const Product& product = IsBetterTransposed(given) ? transposed : given;
  Range rows{0, product.rows}, columns{0, product.columns};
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
  MultiplyPanels(product, rows, columns);
}

}  // namespace
}  // namespace fastrl
