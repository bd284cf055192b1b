// Matrix products and convolutions as kernels of a planned step. Only for simd/variant.cpp.
//
// Each begins with three settings: into how many parts the loop's innermost turns cut it, the
// Activation, and whether it rounds to bfloat16.
#pragma once

#include "dense/convolution_kernels.h"
#include "executor/elementwise_kernels.h"

namespace fastrl {
namespace {

float* FloatsOf(char* data) { return reinterpret_cast<float*>(data); }

// The axes are rows, columns and depth. The operands are out, left and right, then `start` if
// settings[3], then `activated` if settings[4].
void RunProduct(const Call& call, char* const* data, size_t iteration) {
  const auto matrix = [&](size_t n, size_t rows, size_t columns) {
    return Strided{FloatsOf(data[n]), call.steps[n][rows], call.steps[n][columns]};
  };
  const size_t parts = call.settings[0], has_start = call.settings[3];
  Multiply({call.sizes[0], call.sizes[2], call.sizes[1], matrix(1, 0, 2), matrix(2, 2, 1),
            has_start ? matrix(3, 0, 1) : Strided{}, matrix(0, 0, 1),
            call.settings[4] ? FloatsOf(data[3 + has_start]) : nullptr,
            Activation(call.settings[1]), call.settings[2] != 0},
           parts > 1 ? iteration % parts : 0, parts);
}

bool IsProduct(const Request& request) {
  const Call& call = request.call;
  const size_t has_start = call.settings[3], is_backward = call.settings[4];
  if (has_start > 1 || is_backward > 1 || request.operands != 3 + has_start + is_backward) {
    return false;
  }
  const size_t *out = call.steps[0], *activated = call.steps[3 + has_start];
  if (is_backward && (out[0] != activated[0] || out[1] != activated[1])) return false;
  return Activation(call.settings[1]) == Activation::kNone || out[0] == 1 || out[1] == 1;
}

// Its shape is in the settings from the fourth on.
Convolution ConvolutionOf(const Call& call) {
  const size_t* const n = call.settings + 3;
  return {n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], call.settings[2] != 0};
}

// Operand 1 is the images. If they are bytes, the float that scales them is this operand.
template <bool kBytes>
auto ImagesOf(char* const* data, [[maybe_unused]] size_t scale) {
  if constexpr (kBytes) {
    return Levels{reinterpret_cast<uint8_t*>(data[1]), *FloatsOf(data[scale])};
  } else {
    return static_cast<const float*>(FloatsOf(data[1]));
  }
}

// The last operand of each is working memory.

template <bool kBytes>
void RunConvolution(const Call& call, char* const* data, size_t iteration) {
  const size_t parts = call.settings[0];
  Convolve(ConvolutionOf(call), ImagesOf<kBytes>(data, 4), FloatsOf(data[2]), FloatsOf(data[3]),
           Activation(call.settings[1]), FloatsOf(data[0]), FloatsOf(data[4 + kBytes]),
           iteration % parts, parts);
}

void RunInputGradient(const Call& call, char* const* data, size_t iteration) {
  const size_t parts = call.settings[0];
  ComputeInputGradient(ConvolutionOf(call), FloatsOf(data[1]), FloatsOf(data[2]), FloatsOf(data[0]),
                       FloatsOf(data[3]), iteration % parts, parts);
}

template <bool kBytes>
void RunFilterGradient(const Call& call, char* const* data, size_t iteration) {
  const size_t parts = call.settings[0];
  ComputeFilterGradient(ConvolutionOf(call), ImagesOf<kBytes>(data, 3), FloatsOf(data[2]),
                        FloatsOf(data[0]), FloatsOf(data[3 + kBytes]), iteration % parts, parts);
}

Kernel FindConvolutionKernel(const Request& request) {
  const size_t* const settings = request.call.settings;
  for (size_t n = 3; n < kMostSettings; ++n) {
    if (settings[n] == 0 || settings[n] >> 31) return nullptr;
  }
  const Convolution c = ConvolutionOf(request.call);
  if (c.window_height > c.height || c.window_width > c.width) return nullptr;
  // In doubles, a product too large for any memory cannot wrap around to a small one.
  const double images = double(c.batch) * c.height * c.width * c.channels;
  const double results = double(c.batch) * WindowsDown(c) * WindowsAcross(c) * c.filters;
  const double window = double(c.window_height) * c.window_width * c.channels;
  const double weights = window * c.filters, patches = kPatchRows * (window + kMostPatchPadding);
  const auto has_room = [&](auto... sizes) {
    size_t n = 0;
    return request.operands == sizeof...(sizes) && ((double(sizes) <= request.room[n++]) && ...);
  };
  const bool bytes = request.types[1] == Type::kU8;
  const double group = GroupSize(c), image = images / c.batch;
  if (IsNamed(request, "convolution") && !(c.bf16 && c.channels % 2)) {
    const double spare = group * image + weights;
    if (bytes && has_room(results, images, weights, c.filters, 1, spare)) {
      return RunConvolution<true>;
    }
    if (!bytes && has_room(results, images, weights, c.filters, spare)) {
      return RunConvolution<false>;
    }
  }
  if (IsNamed(request, "input_gradient") && !bytes && has_room(images, results, weights, patches)) {
    return RunInputGradient;
  }
  if (IsNamed(request, "filter_gradient")) {
    const double sums = settings[0] * weights, spare = group * (image + results / c.batch);
    if (bytes && has_room(sums, images, results, 1, spare)) return RunFilterGradient<true>;
    if (!bytes && has_room(sums, images, results, spare)) return RunFilterGradient<false>;
  }
  return nullptr;
}

Kernel FindDenseKernel(const Request& request) {
  const size_t parts = request.call.settings[0], activation = request.call.settings[1];
  if (parts == 0 || parts >> 16 || activation > size_t(Activation::kElu)) return nullptr;
  const bool is_matmul = IsNamed(request, "matmul");
  for (size_t n = 0; n < request.operands; ++n) {
    const bool is_pixels = n == 1 && !is_matmul && request.types[n] == Type::kU8;
    if (request.types[n] != Type::kF32 && !is_pixels) return nullptr;
  }
  if (is_matmul) return IsProduct(request) ? RunProduct : nullptr;
  return FindConvolutionKernel(request);
}

}  // namespace
}  // namespace fastrl
