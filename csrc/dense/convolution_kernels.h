// A convolution and its two gradients, as matrix products. Only for simd/variant.cpp.
//
// Windows overlap, so all of them together would be several times the images. They are copied into
// the rows of a matrix of patches, as many at a time as stay in the second-level cache.
//
// Every array is dense. Images are [batch, height, width, channels], and results
// [batch, windows down, windows across, filters]. Each function does one of `parts` shares.
#pragma once

#include "dense/product_kernels.h"

namespace fastrl {
namespace {

// With no padding, dilation or groups.
struct Convolution {
  size_t batch, height, width, channels;
  size_t filters, window_height, window_width, stride_down, stride_across;
  bool bf16;
};

// Images that stay bytes until they are copied into patches, and so take a quarter of the cache.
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

// `patches` holds this many rows, each this much longer than a window.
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

template <class Images>
Strided CopyPatches(const Convolution& c, Range windows, Images images, float* patches) {
  ForEachPatchChunk(c, windows, [=]<class V>(V, size_t pixel, size_t at) {
    Store(patches + at, LoadPixels<V>(images, pixel));
  });
  return {patches, PatchStep(c), 1};
}

template <class Visitor>
void ForEachBand(Range windows, Visitor visit) {
  for (size_t done = 0; done < windows.size; done += kPatchRows) {
    visit(Range{windows.first + done, Least(kPatchRows, windows.size - done)});
  }
}

// `weights` are [window height, window width, channels, filters].
template <class Images>
void Convolve(const Convolution& c, Images images, const float* weights, const float* bias,
              Activation activation, float* out, float* patches, size_t part, size_t parts) {
  ForEachBand(Share(c.batch * WindowsPerImage(c), 1, part, parts), [&](Range band) {
    const Strided left = CopyPatches(c, band, images, patches);
    Multiply({band.size,
              WindowSize(c),
              c.filters,
              left,
              {weights, c.filters, 1},
              {bias, 0, 1},
              {out + band.first * c.filters, c.filters, 1},
              nullptr,
              activation,
              c.bf16},
             0, 1);
  });
}

// `weights` are [filters, window height, window width, channels]. `out` is laid out as the images.
void ComputeInputGradient(const Convolution& c, const float* gradient, const float* weights,
                          float* out, float* patches, size_t part, size_t parts) {
  const Range images = Share(c.batch, 1, part, parts);
  const size_t size = c.height * c.width * c.channels, windows = WindowsPerImage(c);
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
template <class Images>
void ComputeFilterGradient(const Convolution& c, Images images, const float* gradient, float* out,
                           float* patches, size_t part, size_t parts) {
  out += part * WindowSize(c) * c.filters;
  __builtin_memset(out, 0, WindowSize(c) * c.filters * sizeof(float));
  const Strided sums{out, c.filters, 1};
  ForEachBand(Share(c.batch * WindowsPerImage(c), 1, part, parts), [&](Range band) {
    const Strided left = Transposed(CopyPatches(c, band, images, patches));
    Multiply({WindowSize(c),
              band.size,
              c.filters,
              left,
              {gradient + band.first * c.filters, c.filters, 1},
              sums,
              sums,
              nullptr,
              Activation::kNone,
              c.bf16},
             0, 1);
  });
}

}  // namespace
}  // namespace fastrl
