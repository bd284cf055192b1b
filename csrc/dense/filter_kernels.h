// The gradient of a convolution's weights: its windows, transposed, times the gradient of its
// result. Only for simd/variant.cpp.
//
// Windows overlap, so all of them together would be several times the images. They are copied a
// band at a time, for as many places as a panel is deep.
#pragma once

#include "dense/product_kernels.h"

namespace fastrl {
namespace {

constexpr size_t kFilterSteps = 128;  // Of a tile. Each takes one place, or a pair in bfloat16.
constexpr size_t kFilterBand = 16 * kTileRows;

// Copies `size` values from each of `count` places into rows that are `step` apart.
void GatherPlaces(const float* from, const size_t* places, size_t count, size_t size, float* to,
                  size_t step) {
  for (size_t place = 0; place < count; ++place, to += step) {
    const float* const values = from + places[place];
    size_t i = 0;
    for (; i + kLanes <= size; i += kLanes) Store(to + i, Load<Floats>(values + i));
    for (; i < size; ++i) to[i] = values[i];
  }
}

// Two places make one row of pairs.
void GatherPlaces(const uint16_t* from, const size_t* places, size_t count, size_t size, float* to,
                  size_t step) {
  for (size_t place = 0; place < count; place += 2, to += step) {
    const bool has_odd = place + 1 < count;
    const uint16_t *even = from + places[place], *odd = from + places[place + has_odd];
    const uint32_t odd_factor = has_odd ? 0x10000 : 0;
    size_t i = 0;
    for (; has_odd && i + kLanes <= size; i += kLanes) {
      Store(to + i, LoadHalves(even + i) | LoadHalves(odd + i) << 16);
    }
    for (; i < size; ++i) Store(to + i, even[i] | odd[i] * odd_factor);
  }
}

// Values [first, first + size) of each window. One past its end is a 1, which gives the bias's row.
template <class T>
void GatherWindows(const FilterGradient& task, const size_t* corners, size_t count, Range values,
                   float* band) {
  const size_t run = task.window * task.channels, window_size = task.window * run;
  for (size_t done = 0, size; done < values.size; done += size) {
    const size_t value = values.first + done;
    size = Least(run - value % run, values.size - done);
    if (value < window_size) {
      const size_t offset = value / run * task.width * task.channels + value % run;
      GatherPlaces(static_cast<const T*>(task.images) + offset, corners, count, size, band + done,
                   kFilterBand);
    } else {
      const uint32_t ones = task.bf16 ? Pair(1.f, 1.f) : __builtin_bit_cast(uint32_t, 1.f);
      for (size_t step = 0; step < kFilterSteps; ++step)
        Store(band + step * kFilterBand + done, ones);
    }
  }
}

template <class T>
void AddFilterGradient(const FilterGradient& task, size_t part, size_t parts) {
  constexpr size_t kPerStep = sizeof(float) / sizeof(T), kPlaces = kFilterSteps * kPerStep;
  constexpr size_t kBlockWidth = kPackedFloats / kFilterSteps;
  const size_t down = (task.height - task.window) / task.stride + 1;
  const size_t across = (task.width - task.window) / task.stride + 1;
  const size_t rows = task.window * task.window * task.channels + 1, filters = task.filters;
  const Strided out{task.out + part * rows * filters, filters, 1};
  __builtin_memset(task.out + part * rows * filters, 0, rows * filters * sizeof(float));

  alignas(64) float panels[kPackedFloats] = {}, band[kFilterSteps * kFilterBand];
  size_t corners[kPlaces], results[kPlaces];  // Where each place is in `images` and `gradient`.
  const Range places = Share(task.batch * down * across, 1, part, parts);
  for (size_t done = 0; done < places.size; done += kPlaces) {
    const size_t count = Least(kPlaces, places.size - done);
    for (size_t i = 0; i < count; ++i) {
      const size_t place = places.first + done + i, line = place / across;
      const size_t y = line / down * task.height + line % down * task.stride;
      corners[i] = (y * task.width + place % across * task.stride) * task.channels;
      results[i] = place * filters;
    }
    for (size_t block = 0; block < filters; block += kBlockWidth) {
      const size_t end = Least(block + kBlockWidth, filters);
      for (size_t row = 0; row < rows; row += kFilterBand) {
        const size_t height = Least(kFilterBand, rows - row);
        GatherWindows<T>(task, corners, count, {row, height}, band);
        for (size_t column = block; column < end; column += kPanelColumns) {
          const size_t width = Least(kPanelColumns, end - column);
          float* const panel = panels + (column - block) * kFilterSteps;
          if (row == 0) {
            GatherPlaces(static_cast<const T*>(task.gradient) + column, results, count, width,
                         panel, kPanelColumns);
          }
          const Strided sums = From(out, row, column);
          const Live steps = AllLive(RoundUp(count, kPerStep) / kPerStep);
          MultiplyStrip({height,
                         width,
                         AllLive(height),
                         steps,
                         {band, 1, kFilterBand},
                         {panel, kPanelColumns, 1},
                         sums,
                         sums,
                         task.bf16,
                         false,
                         nullptr});
        }
      }
    }
  }
}

void ComputeFilterGradient(const FilterGradient& task, size_t part, size_t parts) {
  (task.bf16 ? AddFilterGradient<uint16_t> : AddFilterGradient<float>)(task, part, parts);
}

}  // namespace
}  // namespace fastrl
