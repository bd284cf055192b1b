// Portable vectors, on the vector extensions of GCC and Clang. Only for simd/variant.cpp.
//
// Arithmetic, comparison and `?:` work lane by lane, so a template over `V` serves every width,
// and plain `float` too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace fastrl {
namespace {

template <class T, size_t kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T>
struct VectorOf<T, 1> {
  using Type = T;
};

constexpr size_t kLanes = FASTRL_LANES;
using Floats = VectorOf<float, kLanes>::Type;  // The widest that this variant has.
using Quad = VectorOf<float, 4>::Type;

template <class V>
constexpr size_t kLanesOf = sizeof(V) / sizeof(float);

// The integer vector with as many lanes as V. As a condition, a lane is true unless it is zero.
template <class V>
using Bits = typename VectorOf<uint32_t, kLanesOf<V>>::Type;

// Loads and stores need no alignment.
template <class V>
V Load(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
void Store(float* to, V vector) {
  __builtin_memcpy(to, &vector, sizeof(V));
}

template <class V>
V Broadcast(float x) {
  return x - V{};  // Unlike x + 0, this is x even for -0, so the compiler drops the arithmetic.
}

// One byte per lane. GCC widens bytes poorly, so the common widths are spelt out.
template <class V>
Bits<V> LoadFlags(const uint8_t* from) {
  constexpr size_t kCount = kLanesOf<V>;
#ifdef __AVX512F__
  if constexpr (kCount == 16) return Bits<V>(_mm512_maskz_cvtepu8_epi32(-1, Load<__m128i>(from)));
#endif
#ifdef __AVX2__
  if constexpr (kCount == 8) return Bits<V>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#endif
  if constexpr (kCount == 1) {
    return *from;
  } else if constexpr (kCount == 4 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
    return Load<uint32_t>(from) & Bits<V>{0xff, 0xff00, 0xff0000, 0xff000000};
  } else {
    return __builtin_convertvector(Load<typename VectorOf<uint8_t, kCount>::Type>(from), Bits<V>);
  }
}

// One byte per lane, as its value.
template <class V>
V LoadLevels(const uint8_t* from) {
  constexpr size_t kCount = kLanesOf<V>;
  using Whole = typename VectorOf<int32_t, kCount>::Type;
  if constexpr (kCount == 1) {
    return *from;
  } else if constexpr (kCount == 4) {
    return __builtin_convertvector(Whole{from[0], from[1], from[2], from[3]}, V);
  } else {
    return __builtin_convertvector(Whole(LoadFlags<V>(from)), V);
  }
}

// These two keep a NaN in x.
template <class V>
V AtMost(V x, float limit) {
  return limit < x ? Broadcast<V>(limit) : x;
}

template <class V>
V AtLeast(V x, float limit) {
  return limit > x ? Broadcast<V>(limit) : x;
}

// Combines the lanes that are four apart.
template <class Combine>
Quad FoldToQuad(Floats x, Combine combine) {
  Quad parts[kLanes / 4];
  __builtin_memcpy(parts, &x, sizeof(x));
  for (size_t i = 1; i < kLanes / 4; ++i) parts[0] = combine(parts[0], parts[i]);
  return parts[0];
}

// The even lanes of `a` and then of `b`, or with kFirst of 1 the odd ones.
template <size_t kFirst>
Floats EveryOther(Floats a, Floats b) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
    return Floats{(2 * kLane < kLanes ? a : b)[(2 * kLane + kFirst) % kLanes]...};
  }(std::make_index_sequence<kLanes>());
}

// Calls `visit(Floats{}, i)` on the whole vectors of [0, size), and `visit(0.f, i)` on the rest.
template <class Visitor>
[[gnu::always_inline]] inline void ForEachChunk(size_t size, Visitor visit) {
  size_t i = 0;
  for (; i + kLanes <= size; i += kLanes) visit(Floats{}, i);
  for (; i < size; ++i) visit(float{}, i);
}

// Calls `visit(V{}, i)` on chunks that tile [0, size), last first, with V as wide as still fits.
template <class Visitor>
[[gnu::always_inline]] inline void ForEachChunkBackwards(size_t size, Visitor visit) {
  size_t i = size;
  while (i >= kLanes) visit(Floats{}, i -= kLanes);
  if constexpr (kLanes > 4) {
    while (i >= 4) visit(Quad{}, i -= 4);
  }
  while (i >= 1) visit(float{}, i -= 1);
}

}  // namespace
}  // namespace fastrl
