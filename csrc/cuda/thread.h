// What a kernel is, and the few operations that differ between a GPU and its emulation.
//
// A kernel is a plain struct with `threads()` and a call operator that does the work of one of
// them. Threads never wait for each other, and meet only in the atomic operations below. So the
// host can run a kernel exactly, one thread after another, in any order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#ifdef __CUDACC__
#define FASTRL_HOST_DEVICE __host__ __device__
#else
#define FASTRL_HOST_DEVICE
#endif

#ifdef __CUDA_ARCH__
#define FASTRL_UNROLL _Pragma("unroll")
#else
#define FASTRL_UNROLL
#endif

namespace fastrl::cuda {

inline constexpr unsigned kBlockThreads = 128;

template <class Kernel>
size_t BlocksOf(const Kernel& kernel) {
  return (kernel.threads() + kBlockThreads - 1) / kBlockThreads;
}

template <class Kernel>
FASTRL_HOST_DEVICE void RunThread(const Kernel& kernel, unsigned block, unsigned thread) {
  const size_t index = size_t{block} * kBlockThreads + thread;
  if (index < kernel.threads()) kernel(index);
}

FASTRL_HOST_DEVICE inline void AtomicMax(uint32_t* target, uint32_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(target, value);
#else
  if (value > *target) *target = value;
#endif
}

// This and AtomicMin are for doubles >= +0, which sort as their bits do.
FASTRL_HOST_DEVICE inline void AtomicMax(double* target, double value) {
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<long long*>(target), __double_as_longlong(value));
#else
  if (value > *target) *target = value;
#endif
}

FASTRL_HOST_DEVICE inline void AtomicMin(double* target, double value) {
#ifdef __CUDA_ARCH__
  atomicMin(reinterpret_cast<long long*>(target), __double_as_longlong(value));
#else
  if (value < *target) *target = value;
#endif
}

// Zeroes `target` if it holds `expected`, and says whether it did.
FASTRL_HOST_DEVICE inline bool AtomicClearIf(uint32_t* target, uint32_t expected) {
#ifdef __CUDA_ARCH__
  return atomicCAS(target, expected, 0u) == expected;
#else
  if (*target != expected) return false;
  *target = 0;
  return true;
#endif
}

// The widest word, of at most 16 bytes, that divides all of these sizes and addresses.
template <class... Sizes>
unsigned WidestWord(Sizes... sizes) {
  const size_t bits = (size_t{16} | ... | sizes);
  return static_cast<unsigned>(bits & -bits);
}

// Both addresses must be multiples of `width`, which comes from WidestWord.
FASTRL_HOST_DEVICE inline void CopyWord(std::byte* to, const std::byte* from, unsigned width) {
#ifdef __CUDA_ARCH__
  if (width == 16) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  } else if (width == 8) {
    *reinterpret_cast<uint64_t*>(to) = *reinterpret_cast<const uint64_t*>(from);
  } else if (width == 4) {
    *reinterpret_cast<uint32_t*>(to) = *reinterpret_cast<const uint32_t*>(from);
  } else if (width == 2) {
    *reinterpret_cast<uint16_t*>(to) = *reinterpret_cast<const uint16_t*>(from);
  } else {
    *to = *from;
  }
#else
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) & (width - 1)) {
    throw std::logic_error("a GPU would stop at this misaligned address");
  }
  std::memcpy(to, from, width);
#endif
}

}  // namespace fastrl::cuda
