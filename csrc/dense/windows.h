// A product whose left matrix is the windows of images, read where they lie. Only for
// simd/variant.cpp.
//
// Windows overlap, so a copy of them would be several times the images.
#pragma once

#include "dense/product_kernels.h"

namespace fastrl {
namespace {

// One axis of that matrix: the offsets that three nested loops reach, from turn `first` on.
struct Walk {
  size_t first;
  size_t middle_count, inner_count;
  size_t outer_step, middle_step, inner_step;
};

void FillOffsets(const Walk& walk, Range range, size_t* offsets) {
  const size_t turn = walk.first + range.first;
  size_t inner = turn % walk.inner_count, middle = turn / walk.inner_count % walk.middle_count;
  size_t outer = turn / walk.inner_count / walk.middle_count;
  for (size_t i = 0; i < range.size; ++i) {
    offsets[i] = outer * walk.outer_step + middle * walk.middle_step + inner * walk.inner_step;
    if (++inner == walk.inner_count && (inner = 0, ++middle == walk.middle_count)) {
      middle = 0, ++outer;
    }
  }
}

// Which channels of some images hold more than zeros.
class LiveChannels {
 public:
  LiveChannels(const float* images, size_t pixels, size_t channels) : channels_(channels) {
    if (channels < kLanes || channels > kMostLines) return;
    uint8_t order[kMostLines];
    const Live live = LiveColumns({images, channels, 1}, pixels, channels, order);
    has_dead_ = live.count < channels;
    for (size_t i = 0; i < channels; ++i) is_live_[live.order[i]] = i < live.count;
  }

  // Of this range of a window's elements.
  Live Among(Range range, uint8_t* order) const {
    if (!has_dead_) return AllLive(range.size);
    size_t live = 0, dead = range.size;
    for (size_t i = 0, channel = range.first % channels_; i < range.size; ++i) {
      order[is_live_[channel] ? live++ : --dead] = uint8_t(i);
      if (++channel == channels_) channel = 0;
    }
    return {order, live};
  }

 private:
  size_t channels_;
  bool has_dead_ = false;
  bool is_live_[kMostLines];
};

// Element (row, k) of `left` lies past its data by the sum of the two walks' offsets, and its steps
// are unused. `right` is dense. With `bf16`, it and `right` hold pairs already, and the depth
// counts pairs.
struct WindowProduct {
  Product product;
  Walk rows, depth;
  bool rows_are_windows;  // Otherwise they are a window's elements, and the depth is of windows.
};

void MultiplyWindows(const WindowProduct& given, const LiveChannels& channels) {
  const Product& product = given.product;
  const bool relu =
      product.activation == Activation::kRelu && Padded(product.columns) == product.columns;
  alignas(64) float packed[kPanelDepth * kPanelColumns];
  size_t row_offsets[kBandRows], step_offsets[kPanelDepth];
  uint8_t order[kMostLines];
  for (size_t column = 0; column < product.columns; column += kPanelColumns) {
    const size_t width = Least(kPanelColumns, product.columns - column);
    for (size_t k = 0; k < product.depth; k += kPanelDepth) {
      const Range steps{k, Least(kPanelDepth, product.depth - k)};
      Strided panel = From(product.right, k, column);
      if (product.columns != Padded(width)) {  // Otherwise its rows are a panel's already.
        Pack(panel, steps.size, width, packed);
        panel = {packed, kPanelColumns, 1};
      }
      FillOffsets(given.depth, steps, step_offsets);
      const bool skips = IsFinite(panel, AllLive(steps.size).order, steps.size, product.bf16,
                                  Padded(width) / kLanes);
      const Live live_steps =
          skips && given.rows_are_windows ? channels.Among(steps, order) : AllLive(steps.size);
      for (size_t row = 0; row < product.rows; row += kBandRows) {
        const Range rows{row, Least(kBandRows, product.rows - row)};
        FillOffsets(given.rows, rows, row_offsets);
        const Live live_rows =
            skips && !given.rows_are_windows ? channels.Among(rows, order) : AllLive(rows.size);
        MultiplyStrip({rows.size, width, live_rows, live_steps, product.left, panel,
                       From(k > 0 ? product.out : product.start, row, column),
                       From(product.out, row, column), product.bf16,
                       relu && k + steps.size == product.depth, nullptr, row_offsets,
                       step_offsets});
      }
    }
  }
  if (!relu) Finish(product, {0, product.rows}, {0, product.columns});
}

}  // namespace
}  // namespace fastrl
