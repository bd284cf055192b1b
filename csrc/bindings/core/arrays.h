// Checked access to NumPy arrays. Nothing here converts or copies, and every error names the
// argument, what came and what was expected.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

#include "stats/numeric.h"

namespace fastrl {

namespace py = pybind11;

using Shape = std::span<const py::ssize_t>;

std::string Describe(Shape shape);  // Such as "[128, 64]".

template <class T>
constexpr Dtype DtypeOf() {
  if constexpr (std::is_same_v<T, float>) return Dtype::kF32;
  if constexpr (std::is_same_v<T, double>) return Dtype::kF64;
  if constexpr (std::is_same_v<T, uint8_t>) return Dtype::kBool;  // Kernels read flags as bytes.
  if constexpr (std::is_same_v<T, std::byte>) return Dtype::kU8;
}

// An aligned, C-contiguous array of a numeric dtype, borrowed from the caller.
class ArrayArg {
 public:
  ArrayArg(const char* name, py::handle object);

  // Whether `object` is such an array, with this dtype if one is given, and no subclass.
  static bool Accepts(py::handle object, std::optional<Dtype> dtype = {});

  Shape shape() const;
  size_t size() const;

  const ArrayArg& WithShape(Shape expected) const;
  const ArrayArg& WithShape(std::initializer_list<size_t> expected) const;
  const ArrayArg& WithSize(size_t expected) const;

  template <class T>
  const T* Read() const {
    return static_cast<const T*>(CheckedData(DtypeOf<T>(), /*writable=*/false));
  }
  template <class T>
  T* Write() const {
    return static_cast<T*>(CheckedData(DtypeOf<T>(), /*writable=*/true));
  }

  NumericMatrix Flat() const;  // As a single row.
  NumericMatrix Rows() const;  // The first axis by all the others.

  [[noreturn]] void RejectShape(const std::string& expected) const;

 private:
  void* CheckedData(Dtype dtype, bool writable) const;

  const char* name_;
  py::handle object_;
  Dtype dtype_;
};

// The data of an array of this shape, or null for None.
template <class T>
const T* ReadOptional(const char* name, py::handle object, std::initializer_list<size_t> shape) {
  return object.is_none() ? nullptr : ArrayArg(name, object).WithShape(shape).Read<T>();
}

// Uninitialised, or a view of `data` inside `base`. Unlike py::array's constructors, this builds
// no vectors of shape and strides, which would take as long as a small kernel does.
py::array NewArray(const py::dtype& dtype, Shape shape, void* data = nullptr, py::handle base = {});

// A new array and where to write it.
template <class T>
struct Output {
  template <class... Sizes>
  explicit Output(Sizes... sizes)
      : array(NewArray(py::dtype::of<T>(),
                       std::initializer_list<py::ssize_t>{static_cast<py::ssize_t>(sizes)...})),
        data(static_cast<T*>(array.mutable_data())) {}

  py::array array;
  T* data;
};

// Releases the GIL unless the work is brief: taking it back from a busy thread can cost 5 ms.
class ReleaseGilIfLarge {
 public:
  explicit ReleaseGilIfLarge(size_t elements) {
    if (elements >= 16384) released_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> released_;
};

}  // namespace fastrl
