// What every kernel of a planned step is called with.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastrl {

// Arithmetic is done in the first three. The rest are only converted and moved.
enum class Type { kF32, kF64, kI64, kI32, kI16, kI8, kU8, kBool, kBf16, kF16, kU16, kU32, kU64 };

inline constexpr size_t kMostOperands = 6;
inline constexpr size_t kMostSettings = 12;

// A kernel works over three axes. Element (i, j, k) of operand n lies
// i * steps[n][0] + j * steps[n][1] + k * steps[n][2] elements past its data, and the kernel
// touches nothing else. Operand 0 is the result.
struct Call {
  size_t sizes[3];  // None is 0.
  size_t steps[kMostOperands][3];
  size_t settings[kMostSettings];
};

// `iteration` counts the turns of the loop around the call.
using Kernel = void (*)(const Call& call, char* const* data, size_t iteration);

// A call as it is asked for, before a kernel has been chosen.
struct Request {
  const char* name;
  Call call;
  size_t operands;
  Type types[kMostOperands];
  // For kernels whose operands do not fit three axes: the elements that each may touch.
  size_t room[kMostOperands];
};

}  // namespace fastrl
