// Copies and prefetches of short byte ranges whose length is known only at run time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace fastrl::replay {

inline constexpr size_t kCacheLine = 64;
// How many items ahead a loop prefetches: enough to hide the latency of memory.
inline constexpr size_t kLookahead = 24;

// memcpy, without the call for the few dozen bytes that most fields hold.
inline void CopyBytes(std::byte* to, const std::byte* from, size_t bytes) {
  const auto copy_both_ends = [&](size_t width) {
    std::memcpy(to, from, width);
    std::memcpy(to + bytes - width, from + bytes - width, width);
  };
  if (bytes > 128) {
    std::memcpy(to, from, bytes);
  } else if (bytes >= 64) {
    copy_both_ends(64);
  } else if (bytes >= 32) {
    copy_both_ends(32);
  } else if (bytes >= 16) {
    copy_both_ends(16);
  } else if (bytes >= 8) {
    copy_both_ends(8);
  } else if (bytes >= 4) {
    copy_both_ends(4);
  } else {
    for (size_t i = 0; i < bytes; ++i) to[i] = from[i];
  }
}

// Requests the start of a range. The processor's own prefetcher follows a long one from there.
// Always inlined, because GCC drops calls to a function that does nothing but prefetch.
[[gnu::always_inline]] inline void Prefetch(const void* start, size_t bytes) {
  const auto first = reinterpret_cast<uintptr_t>(start);
  const uintptr_t end = first + std::min(bytes, 4 * kCacheLine);
  for (uintptr_t line = first & -kCacheLine; line < end; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

}  // namespace fastrl::replay
