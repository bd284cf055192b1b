// Read-only arrays whose element type is known only at run time.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace fastrl {

// NumPy's bool. It is read as a byte because a view can hold values other than 0 and 1.
struct Bool {
  uint8_t byte;
  operator float() const { return byte != 0; }
};

// IEEE binary16, which C++20 lacks.
struct Half {
  uint16_t bits;

  operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    float value;
    if (magnitude < 0x0400) {
      value = static_cast<float>(magnitude) * 0x1p-24f;  // Subnormal.
    } else if (magnitude < 0x7c00) {
      value = std::bit_cast<float>((magnitude << 13) + ((127 - 15) << 23));
    } else {
      value = std::bit_cast<float>((magnitude << 13) | 0x7f800000);  // Infinity or NaN.
    }
    return bits & 0x8000 ? -value : value;
  }
};

enum class Dtype { kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kF32, kF64 };

// A row-major [rows, columns] matrix that someone else owns.
struct NumericMatrix {
  const void* data;
  Dtype dtype;
  size_t rows;
  size_t columns;

  size_t size() const { return rows * columns; }

  // Calls `visit` with the data as a pointer to its true type.
  template <class Visitor>
  auto Visit(Visitor visit) const {
    // clang-format off
    switch (dtype) {
      case Dtype::kBool: return visit(static_cast<const Bool*>(data));
      case Dtype::kI8:   return visit(static_cast<const int8_t*>(data));
      case Dtype::kI16:  return visit(static_cast<const int16_t*>(data));
      case Dtype::kI32:  return visit(static_cast<const int32_t*>(data));
      case Dtype::kI64:  return visit(static_cast<const int64_t*>(data));
      case Dtype::kU8:   return visit(static_cast<const uint8_t*>(data));
      case Dtype::kU16:  return visit(static_cast<const uint16_t*>(data));
      case Dtype::kU32:  return visit(static_cast<const uint32_t*>(data));
      case Dtype::kU64:  return visit(static_cast<const uint64_t*>(data));
      case Dtype::kF16:  return visit(static_cast<const Half*>(data));
      case Dtype::kF32:  return visit(static_cast<const float*>(data));
      case Dtype::kF64:  return visit(static_cast<const double*>(data));
    }
    // clang-format on
    __builtin_unreachable();
  }
};

}  // namespace fastrl
