// A convolution and its two gradients, as matrix products. Only for simd/variant.cpp.
//
// Every array is dense. Images are [batch, height, width, channels], and results
// [batch, windows down, windows across, filters]. Each function does one of `parts` shares.
#pragma once

#include "dense/windows.h"

namespace fastrl {
namespace {

// With no padding, dilation or groups.
struct Convolution {
  size_t batch, height, width, channels;
  size_t filters, window_height, window_width, stride_down, stride_across;
  bool bf16;
};

// Images that stay bytes until a few at a time are worked on, and so take a quarter of the memory.
struct Levels {
  const uint8_t* data;
  float scale;
};

template <class V>
V LoadPixels(const float* images, size_t first) {
  return Load<V>(images + first);
}

template <class V>
V LoadPixels(Levels images, size_t first) {
  return LoadLevels<V>(images.data + first) * images.scale;
}

// Patches are copies of windows: this many rows, each up to this much longer than a window.
constexpr size_t kPatchRows = kBandRows;
constexpr size_t kMostPatchPadding = 32;

size_t WindowsDown(const Convolution& c) {
  return (c.height - c.window_height) / c.stride_down + 1;
}
size_t WindowsAcross(const Convolution& c) {
  return (c.width - c.window_width) / c.stride_across + 1;
}
size_t WindowsPerImage(const Convolution& c) { return WindowsDown(c) * WindowsAcross(c); }
size_t WindowSize(const Convolution& c) { return c.window_height * c.window_width * c.channels; }

size_t ImageSize(const Convolution& c) { return c.height * c.width * c.channels; }

// Images go in groups, few enough for the second-level cache and enough to pay for packing.
size_t GroupSize(const Convolution& c) {
  return Least(c.batch, 2 * ((kPatchRows - 1) / WindowsPerImage(c) + 1));
}

// An odd number of cache lines, so that a column of patches does not crowd into a few cache sets.
size_t PatchStep(const Convolution& c) { return RoundUp(WindowSize(c), 16) | 16; }

// Calls visit(V{}, offset in the images, offset in the patches) on chunks that tile the windows.
template <class Visitor>
[[gnu::always_inline]] inline void ForEachPatchChunk(const Convolution c, Range windows,
                                                     Visitor visit) {
  const size_t down = WindowsDown(c), across = WindowsAcross(c), step = PatchStep(c);
  const size_t run = c.window_width * c.channels, line = c.width * c.channels;
  size_t x = windows.first % across, y = windows.first / across % down;
  size_t image = windows.first / across / down;
  for (size_t patch = 0; patch < windows.size; ++patch) {
    size_t pixel = (image * c.height + y * c.stride_down) * line + x * c.stride_across * c.channels;
    for (size_t at = patch * step, end = at + c.window_height * run; at < end; at += run) {
      size_t i = 0;
#pragma GCC unroll 4
      for (; i + kLanes <= run; i += kLanes) visit(Floats{}, pixel + i, at + i);
      for (; i + 4 <= run; i += 4) visit(Quad{}, pixel + i, at + i);
      for (; i < run; ++i) visit(float{}, pixel + i, at + i);
      pixel += line;
    }
    if (++x == across && (x = 0, ++y == down)) y = 0, ++image;
  }
}

template <class Visitor>
void ForEachBand(Range windows, Visitor visit) {
  for (size_t done = 0; done < windows.size; done += kPatchRows) {
    visit(Range{windows.first + done, Least(kPatchRows, windows.size - done)});
  }
}

// From the window numbered `first` on, in images whose pixels are `channels` floats.
Walk OverWindows(const Convolution& c, size_t channels, size_t first) {
  const size_t line = c.width * channels;
  return {first,           WindowsDown(c),       WindowsAcross(c),
          c.height * line, c.stride_down * line, c.stride_across * channels};
}

Walk WithinWindow(const Convolution& c, size_t channels) {
  return {0, c.window_height, c.window_width * channels, 0, c.width * channels, 1};
}

// A run of values as floats: where they lie, or converted into `spare`.
template <class Images>
const float* AsFloats(Images images, Range run, float* spare) {
  if constexpr (__is_same(Images, Levels)) {
    ForEachChunk(run.size, [&]<class V>(V, size_t i) {
      Store(spare + i, LoadPixels<V>(images, run.first + i));
    });
    return spare;
  } else {
    return images + run.first;
  }
}

// A run of an even number of values as pairs of bfloat16 neighbours, in `spare`.
template <class Images>
const float* AsNeighbourPairs(Images images, Range run, float* spare) {
  ForEachChunk(run.size / 2, [&]<class V>(V, size_t i) {
    const size_t at = run.first + 2 * i;
    const V values[] = {LoadPixels<V>(images, at), LoadPixels<V>(images, at + kLanesOf<V>)};
    if constexpr (__is_same(V, float)) {
      Store(spare + i, Pair(values[0], values[1]));
    } else {
      Store(spare + i, PairNeighbours(reinterpret_cast<const float*>(values)));
    }
  });
  return spare;
}

// A run as bfloat16 pairs in `spare`: each of the first `half` values with the one that is `half`
// further on, or with 0 past the end.
template <class Images>
const float* AsPairedHalves(Images images, Range run, size_t half, float* spare) {
  const size_t paired = run.size - half;
  ForEachChunk(paired, [&]<class V>(V, size_t i) {
    const size_t at = run.first + i;
    const V first = LoadPixels<V>(images, at), second = LoadPixels<V>(images, at + half);
    if constexpr (__is_same(V, float)) {
      Store(spare + i, Pair(first, second));
    } else {
      Store(spare + i, PairLanes(first, second));
    }
  });
  ForEachChunk(half - paired, [&]<class V>(V, size_t i) {
    Store(spare + paired + i, Pair(LoadPixels<V>(images, run.first + paired + i), V{}));
  });
  return spare;
}

// `weights` are [window height, window width, channels, filters]. With `bf16` the channels are an
// even number. `spare` has room for the weights and a group of images.
template <class Images>
void Convolve(const Convolution& c, Images images, const float* weights, const float* bias,
              Activation activation, float* out, float* spare, size_t part, size_t parts) {
  const size_t per_step = c.bf16 ? 2 : 1, channels = c.channels / per_step;
  const size_t windows = WindowsPerImage(c), size = ImageSize(c);
  Strided right{weights, c.filters, 1};
  if (c.bf16) {
    right = Transposed(RoundToPairs(Transposed(right), c.filters, WindowSize(c), c.filters,
                                    spare + GroupSize(c) * size));
  }
  const Range share = Share(c.batch * windows, 1, part, parts);
  for (size_t first = share.first, end = first + share.size, count; first < end; first += count) {
    const size_t image = first / windows;
    count = Least((image + GroupSize(c)) * windows, end) - first;
    const Range run{image * size, ((first + count - 1) / windows + 1 - image) * size};
    const float* const left =
        c.bf16 ? AsNeighbourPairs(images, run, spare) : AsFloats(images, run, spare);
    const Product product{count,
                          WindowSize(c) / per_step,
                          c.filters,
                          {left, 0, 0},
                          right,
                          {bias, 0, 1},
                          {out + first * c.filters, c.filters, 1},
                          nullptr,
                          activation,
                          c.bf16};
    MultiplyWindows(
        {product, OverWindows(c, channels, first % windows), WithinWindow(c, channels), true},
        LiveChannels(left, run.size / c.channels, channels));
  }
}

// `weights` are [filters, window height, window width, channels]. `out` is laid out as the images.
// Windows overlap there, so their gradients are worked out as patches, and then added up.
void ComputeInputGradient(const Convolution& c, const float* gradient, const float* weights,
                          float* out, float* patches, size_t part, size_t parts) {
  const Range images = Share(c.batch, 1, part, parts);
  const size_t size = ImageSize(c), windows = WindowsPerImage(c);
  size_t cleared = images.first;  // Each image is cleared when it is reached, to keep it in cache.
  ForEachBand({images.first * windows, images.size * windows}, [&](Range band) {
    for (; cleared * windows < band.first + band.size; ++cleared) {
      __builtin_memset(out + cleared * size, 0, size * sizeof(float));
    }
    Multiply({band.size,
              c.filters,
              WindowSize(c),
              {gradient + band.first * c.filters, c.filters, 1},
              {weights, WindowSize(c), 1},
              {},
              {patches, PatchStep(c), 1},
              nullptr,
              Activation::kNone,
              c.bf16},
             0, 1);
    ForEachPatchChunk(c, band, [=]<class V>(V, size_t pixel, size_t at) {
      Store(out + pixel, Load<V>(out + pixel) + Load<V>(patches + at));
    });
  });
}

// `out` is [parts, window height, window width, channels, filters], and the caller adds parts up.
// `spare` has room for a group of images and their results.
template <class Images>
void ComputeFilterGradient(const Convolution& c, Images images, const float* gradient, float* out,
                           float* spare, size_t part, size_t parts) {
  out += part * WindowSize(c) * c.filters;
  __builtin_memset(out, 0, WindowSize(c) * c.filters * sizeof(float));
  const Strided sums{out, c.filters, 1};
  const size_t windows = WindowsPerImage(c), size = ImageSize(c), results = windows * c.filters;
  const Range share = Share(c.batch, 1, part, parts);
  for (size_t first = share.first, end = first + share.size; first < end; first += GroupSize(c)) {
    // In bfloat16, a step of depth takes the same window of two images.
    const size_t count = Least(GroupSize(c), end - first), deep = c.bf16 ? (count + 1) / 2 : count;
    const auto operand = [&](auto values, size_t each, float* room) {
      const Range run{first * each, count * each};
      return c.bf16 ? AsPairedHalves(values, run, deep * each, room) : AsFloats(values, run, room);
    };
    const float* const left = operand(images, size, spare);
    const float* const right = operand(gradient, results, spare + GroupSize(c) * size);
    const Product product{WindowSize(c),         deep * windows, c.filters, {left, 0, 0},
                          {right, c.filters, 1}, sums,           sums,      nullptr,
                          Activation::kNone,     c.bf16};
    MultiplyWindows({product, WithinWindow(c, c.channels), OverWindows(c, c.channels, 0), false},
                    LiveChannels(left, deep * c.height * c.width, c.channels));
  }
}

}  // namespace
}  // namespace fastrl
