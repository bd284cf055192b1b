#include "bindings/core/arrays.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <vector>

namespace fastrl {
namespace {

using py::detail::array_proxy;
using py::detail::npy_api;

bool IsArray(py::handle object) { return npy_api::get().PyArray_Check_(object.ptr()); }

bool HasFlags(py::handle array, int flags) {
  return (array_proxy(array.ptr())->flags & flags) == flags;
}

bool IsDense(py::handle array) {
  return HasFlags(array, npy_api::NPY_ARRAY_C_CONTIGUOUS_ | npy_api::NPY_ARRAY_ALIGNED_);
}

std::optional<Dtype> NumericDtype(py::handle array) {
  const auto dtype = py::reinterpret_borrow<py::dtype>(array_proxy(array.ptr())->descr);
  if (dtype.byteorder() == (std::endian::native == std::endian::little ? '>' : '<')) return {};
  // clang-format off
  switch (dtype.char_()) {
    case '?': return Dtype::kBool;
    case 'b': return Dtype::kI8;
    case 'h': return Dtype::kI16;
    case 'i': return Dtype::kI32;
    case 'l': return sizeof(long) == 8 ? Dtype::kI64 : Dtype::kI32;
    case 'q': return Dtype::kI64;
    case 'B': return Dtype::kU8;
    case 'H': return Dtype::kU16;
    case 'I': return Dtype::kU32;
    case 'L': return sizeof(long) == 8 ? Dtype::kU64 : Dtype::kU32;
    case 'Q': return Dtype::kU64;
    case 'e': return Dtype::kF16;
    case 'f': return Dtype::kF32;
    case 'd': return Dtype::kF64;
    default: return {};
  }
  // clang-format on
}

[[noreturn]] void RejectDtype(const char* name, py::handle array, const char* expected) {
  const std::string found = py::str(array.attr("dtype"));
  throw py::type_error(std::string(name) + " has dtype " + found + "; expected " + expected);
}

size_t Product(Shape shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<size_t>());
}

}  // namespace

std::string Describe(Shape shape) {
  std::string text = "[";
  for (const py::ssize_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

ArrayArg::ArrayArg(const char* name, py::handle object) : name_(name), object_(object) {
  if (!IsArray(object)) {
    throw py::type_error(std::string(name) + " has type " + Py_TYPE(object.ptr())->tp_name +
                         "; expected a NumPy array");
  }
  const std::optional<Dtype> dtype = NumericDtype(object);
  if (!dtype) RejectDtype(name, object, "bool, an integer, float16, float32 or float64");
  if (!IsDense(object)) {
    throw py::value_error(std::string(name) + " is not C-contiguous and aligned; pass a copy");
  }
  dtype_ = *dtype;
}

bool ArrayArg::Accepts(py::handle object, std::optional<Dtype> dtype) {
  if (!Py_IS_TYPE(object.ptr(), npy_api::get().PyArray_Type_) || !IsDense(object)) return false;
  const std::optional<Dtype> own = NumericDtype(object);
  return own && own == dtype.value_or(*own);
}

Shape ArrayArg::shape() const {
  const auto* array = array_proxy(object_.ptr());
  return {array->dimensions, static_cast<size_t>(array->nd)};
}

size_t ArrayArg::size() const { return Product(shape()); }

const ArrayArg& ArrayArg::WithShape(Shape expected) const {
  if (!std::ranges::equal(shape(), expected)) RejectShape(Describe(expected));
  return *this;
}

const ArrayArg& ArrayArg::WithShape(std::initializer_list<size_t> expected) const {
  const auto same = [](py::ssize_t a, size_t b) { return static_cast<size_t>(a) == b; };
  if (!std::ranges::equal(shape(), expected, same)) {
    RejectShape(Describe(std::vector<py::ssize_t>(expected.begin(), expected.end())));
  }
  return *this;
}

const ArrayArg& ArrayArg::WithSize(size_t expected) const {
  if (size() != expected) RejectShape(std::to_string(expected) + " values");
  return *this;
}

NumericMatrix ArrayArg::Flat() const {
  return {array_proxy(object_.ptr())->data, dtype_, 1, size()};
}

NumericMatrix ArrayArg::Rows() const {
  if (shape().empty()) RejectShape("a batch axis");
  return {array_proxy(object_.ptr())->data, dtype_, static_cast<size_t>(shape()[0]),
          Product(shape().subspan(1))};
}

void ArrayArg::RejectShape(const std::string& expected) const {
  throw py::value_error(std::string(name_) + " has shape " + Describe(shape()) + "; expected " +
                        expected);
}

void* ArrayArg::CheckedData(Dtype dtype, bool writable) const {
  if (dtype != dtype_) {
    const char* floats = dtype == Dtype::kF32 ? "float32" : "float64";
    const char* bytes = dtype == Dtype::kBool ? "bool" : "uint8";
    RejectDtype(name_, object_, dtype == Dtype::kBool || dtype == Dtype::kU8 ? bytes : floats);
  }
  if (writable && !HasFlags(object_, npy_api::NPY_ARRAY_WRITEABLE_)) {
    throw py::value_error(std::string(name_) + " is read-only, but is updated in place");
  }
  return array_proxy(object_.ptr())->data;
}

py::array NewArray(const py::dtype& dtype, Shape shape, void* data, py::handle base) {
  const npy_api& api = npy_api::get();
  // Both calls steal a reference: one to the dtype, the other to the base.
  auto array = py::reinterpret_steal<py::array>(api.PyArray_NewFromDescr_(
      api.PyArray_Type_, dtype.inc_ref().ptr(), static_cast<int>(shape.size()), shape.data(),
      /*strides=*/nullptr, data, data ? npy_api::NPY_ARRAY_WRITEABLE_ : 0, nullptr));
  if (!array || (base && api.PyArray_SetBaseObject_(array.ptr(), base.inc_ref().ptr()) != 0)) {
    throw py::error_already_set();
  }
  return array;
}

}  // namespace fastrl
