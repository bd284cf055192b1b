// A dense network's forward pass. Only for simd/variant.cpp.
//
// Weights change between calls, so repacking them would cost as much as using them. Instead the
// activations are transposed: a vector holds one unit's value for several rows, and weights are
// broadcast from where they lie. A block of rows goes through every layer while it is in cache.
// Rows too few to be worth a vector go one by one, as dot products.
#pragma once

#include "dense/network.h"
#include "simd/math.h"

namespace fastrl {
namespace {

static_assert(2 * kLanes <= kBlockRows);

// How many units are summed together. 6 units x 2 vectors, 2 inputs and a weight fill 15 of AVX2's
// 16 registers. With one vector, it takes 8 sums to keep two multipliers busy.
template <size_t kVectors>
constexpr size_t kTileUnits = kVectors == 2 ? 6 : 8;

// Rounds `size` up to whole vectors.
void Activate(Activation activation, float* values, size_t size) {
  const auto apply = [&](auto function) {
    for (size_t i = 0; i < size; i += kLanes) Store(values + i, function(Load<Floats>(values + i)));
  };
  if (activation == Activation::kTanh) apply([](Floats x) { return Tanh(x); });
  if (activation == Activation::kRelu) apply([](Floats x) { return AtLeast(x, 0); });
  if (activation == Activation::kElu) apply([](Floats x) { return Elu(x); });
}

// Computes the layer's units from `first` on. `in` and `out` are [units, kVectors * kLanes].
template <size_t kVectors, size_t kUnits = kTileUnits<kVectors>>
void MultiplyBlock(const Layer layer, const float* in, float* out, size_t first = 0) {
  for (; first + kUnits <= layer.outputs; first += kUnits) {
    const float* weight = layer.weight + first * layer.inputs;
    Floats sums[kUnits][kVectors];
#pragma GCC unroll 8
    for (size_t u = 0; u < kUnits; ++u) {
      for (Floats& sum : sums[u]) sum = Broadcast<Floats>(layer.bias[first + u]);
    }
    for (size_t k = 0; k < layer.inputs; ++k) {
#pragma GCC unroll 8
      for (size_t u = 0; u < kUnits; ++u) {
        for (size_t v = 0; v < kVectors; ++v) {
          sums[u][v] +=
              weight[u * layer.inputs + k] * Load<Floats>(in + (k * kVectors + v) * kLanes);
        }
      }
    }
#pragma GCC unroll 8
    for (size_t u = 0; u < kUnits; ++u) {
      for (size_t v = 0; v < kVectors; ++v) {
        Store(out + ((first + u) * kVectors + v) * kLanes, sums[u][v]);
      }
    }
  }
  // What remains goes in ever smaller tiles: 4, 2, 1.
  if constexpr (kUnits > 1)
    MultiplyBlock<kVectors, (kUnits > 4 ? 4 : kUnits / 2)>(layer, in, out, first);
}

Quad FoldToQuad(Floats x) {
  Quad parts[kLanes / 4];
  __builtin_memcpy(parts, &x, sizeof(x));
  for (size_t i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return parts[0];
}

Quad AddNeighbours(Quad a, Quad b) {
  return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
}

// Computes the layer for one row, four units at a time. Rounds the size of `out` up to match.
void MultiplyRow(const Layer layer, const float* in, float* out) {
  for (size_t first = 0; first < layer.outputs; first += 4) {
    const float* weights[4];
    Quad total{};
    for (size_t u = 0; u < 4; ++u) {
      const size_t unit = first + u < layer.outputs ? first + u : first;  // Spares repeat a unit.
      weights[u] = layer.weight + unit * layer.inputs;
      total[u] = layer.bias[unit];
    }
    size_t k = 0;
    Floats wide[4] = {};
    for (; k + kLanes <= layer.inputs; k += kLanes) {
      for (size_t u = 0; u < 4; ++u) wide[u] += Load<Floats>(weights[u] + k) * Load<Floats>(in + k);
    }
    Quad sums[4];
    for (size_t u = 0; u < 4; ++u) sums[u] = FoldToQuad(wide[u]);
    for (; k + 4 <= layer.inputs; k += 4) {
      for (size_t u = 0; u < 4; ++u) sums[u] += Load<Quad>(weights[u] + k) * Load<Quad>(in + k);
    }
    for (; k < layer.inputs; ++k) {
      total += Quad{weights[0][k], weights[1][k], weights[2][k], weights[3][k]} * in[k];
    }
    total += AddNeighbours(AddNeighbours(sums[0], sums[1]), AddNeighbours(sums[2], sums[3]));
    Store(out + first, total);
  }
}

// Takes at most kRows rows through the network, and tells how many it took.
template <size_t kRows>
size_t ForwardBlock(const Network& network, const float* inputs, size_t rows, float* outputs,
                    float* scratch) {
  if (rows > kRows) rows = kRows;
  float* current = scratch;
  float* next = scratch + kBlockRows * network.max_width;

  size_t width = network.layers[0].inputs;
  if (rows < kRows) __builtin_memset(current, 0, width * kRows * sizeof(float));
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < width; ++i) current[i * kRows + row] = inputs[row * width + i];
  }
  for (size_t depth = 0; depth < network.depth; ++depth) {
    const Layer& layer = network.layers[depth];
    if constexpr (kRows == 1) {
      MultiplyRow(layer, current, next);
    } else {
      MultiplyBlock<kRows / kLanes>(layer, current, next);
    }
    width = layer.outputs;
    Activate(layer.activation, next, width * kRows);
    float* const spent = current;
    current = next;
    next = spent;
  }
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < width; ++i) outputs[row * width + i] = current[i * kRows + row];
  }
  return rows;
}

// Row-major [rows, inputs] -> [rows, outputs]. `scratch` holds 2 * kBlockRows * max_width floats.
// The order of a row's additions, and so its last bits, depends on its place in the batch.
void Forward(Network network, const float* inputs, size_t rows, float* outputs, float* scratch) {
  while (rows > 0) {
    const auto forward_block = rows > kLanes ? ForwardBlock<2 * kLanes>
                               : rows >= 4   ? ForwardBlock<kLanes>
                                             : ForwardBlock<1>;
    const size_t done = forward_block(network, inputs, rows, outputs, scratch);
    inputs += done * network.layers[0].inputs;
    outputs += done * network.layers[network.depth - 1].outputs;
    rows -= done;
  }
}

}  // namespace
}  // namespace fastrl
