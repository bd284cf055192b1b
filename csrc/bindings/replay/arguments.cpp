#include "bindings/replay/arguments.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "bindings/replay/gil.h"

namespace fastrl::replay {
namespace {

using Numpy = py::detail::npy_api;

constexpr size_t kMostAxes = 30;
constexpr size_t kLargestField = size_t{1} << 31;  // Times any capacity, this fits in 64 bits.

// Whether `value` is an aligned, C-contiguous array of this dtype.
bool IsPlainArray(py::handle value, const py::dtype& dtype) {
  constexpr int kFlags = Numpy::NPY_ARRAY_C_CONTIGUOUS_ | Numpy::NPY_ARRAY_ALIGNED_;
  if (!py::isinstance<py::array>(value)) return false;
  const auto* array = py::detail::array_proxy(value.ptr());
  return (array->flags & kFlags) == kFlags &&
         (array->descr == dtype.ptr() ||
          Numpy::get().PyArray_EquivTypes_(array->descr, dtype.ptr()));
}

template <typename To, typename From>
std::vector<To> CopyOf(py::handle value) {
  if (!IsPlainArray(value, py::dtype::of<From>())) {
    throw py::type_error(py::str("expected a contiguous {} array").format(py::dtype::of<From>()));
  }
  const auto array = py::reinterpret_borrow<py::array>(value);
  const auto* first = static_cast<const From*>(array.data());
  return {first, first + array.size()};
}

// py::array's constructor would allocate two vectors for each of a batch's many small arrays.
py::object Empty(const py::dtype& dtype, Shape leading, Shape trailing) {
  py::ssize_t shape[kMostAxes + 2];
  const auto end = std::ranges::copy(trailing, std::ranges::copy(leading, shape).out).out;
  PyObject* array = Numpy::get().PyArray_NewFromDescr_(
      Numpy::get().PyArray_Type_, dtype.inc_ref().ptr(), static_cast<int>(end - shape), shape,
      nullptr, nullptr, 0, nullptr);
  if (!array) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(array);
}

Argument::Field ParseField(py::handle key, py::handle description) {
  auto dtype = description.attr("dtype").cast<py::dtype>();
  auto shape = description.attr("shape").cast<std::vector<py::ssize_t>>();
  bool storable = !dtype.attr("hasobject").cast<bool>();
  size_t bytes = dtype.itemsize();
  for (const py::ssize_t length : shape) {
    storable &= length >= 0 && !__builtin_mul_overflow(bytes, length, &bytes);
  }
  if (!storable || bytes > kLargestField || shape.size() > kMostAxes) {
    throw py::value_error(py::str("{} must be plain data of at most 30 axes and 2 GiB a row")
                              .format(description.attr("name")));
  }
  return {py::reinterpret_borrow<py::object>(key), std::move(dtype), std::move(shape), bytes};
}

py::object Rounded(py::handle original, std::span<const double> values, Shape shape) {
  if (std::ranges::any_of(values, [](double value) { return std::abs(value) > FLT_MAX; })) {
    return py::reinterpret_borrow<py::object>(original);
  }
  py::object array = Empty(py::dtype::of<float>(), shape, {});
  std::ranges::copy(values, reinterpret_cast<float*>(py::detail::array_proxy(array.ptr())->data));
  return array;
}

py::tuple AsTuple(Shape shape) { return py::cast(std::vector(shape.begin(), shape.end())); }

py::str Summary(py::handle value) {
  if (!py::isinstance<py::array>(value)) return py::type::of(value).attr("__name__");
  const auto array = py::reinterpret_borrow<py::array>(value);
  return py::str("{}{}{} of shape {}")
      .format(array.writeable() ? "" : "read-only ",
              IsPlainArray(array, array.dtype()) ? "" : "strided ", array.dtype(),
              array.attr("shape"));
}

}  // namespace

std::vector<int64_t> CopyOfIntegers(py::handle array) { return CopyOf<int64_t, int64_t>(array); }

std::vector<double> CopyOfReals(py::handle array) {
  return IsPlainArray(array, py::dtype::of<float>()) ? CopyOf<double, float>(array)
                                                     : CopyOf<double, double>(array);
}

py::object RoundedIfFloat64(py::handle value) {
  if (py::isinstance<py::array>(value)) {
    const auto array = py::reinterpret_borrow<py::array>(value);
    if (array.itemsize() == sizeof(double) && array.ndim() == 1 &&
        IsPlainArray(array, py::dtype::of<double>())) {
      const std::span values(static_cast<const double*>(array.data()), array.size());
      return Rounded(value, values, {array.shape(), 1});
    }
  } else if (PyFloat_Check(value.ptr())) {
    const double number = PyFloat_AS_DOUBLE(value.ptr());
    return Rounded(value, {&number, 1}, {});
  }
  return py::reinterpret_borrow<py::object>(value);
}

Arrays::Arrays(size_t count) {
  owners_.reserve(count);
  data_.reserve(count);
}

void Arrays::Append(py::handle array) {
  owners_.push_back(py::reinterpret_borrow<py::object>(array));
  data_.push_back(reinterpret_cast<std::byte*>(py::detail::array_proxy(array.ptr())->data));
}

void Arrays::Truncate(size_t count) {
  owners_.resize(count);
  data_.resize(count);
}

bool Argument::Field::Describes(py::handle value, Shape leading) const {
  if (!IsPlainArray(value, dtype)) return false;
  const auto* array = py::detail::array_proxy(value.ptr());
  const Shape actual(array->dimensions, array->nd);
  return actual.size() == leading.size() + shape.size() &&
         std::ranges::equal(actual.first(leading.size()), leading) &&
         std::ranges::equal(actual.last(shape.size()), shape);
}

Argument::Argument(py::handle description)
    : name_(description.attr("name")),
      conform_(description.attr("conform")),
      is_dict_(py::hasattr(description, "fields")) {
  PyObject* name = name_.release().ptr();
  PyUnicode_InternInPlace(&name);  // Attribute look-ups are cached by the name's address.
  name_ = py::reinterpret_steal<py::str>(name);
  if (!is_dict_) {
    fields_.push_back(ParseField(py::none(), description));
    return;
  }
  for (const auto [key, field] : description.attr("fields").cast<py::dict>()) {
    fields_.push_back(ParseField(key, field));
  }
}

// What `value` holds for a field, or None.
py::handle Argument::Find(py::handle value, const Field& field) const {
  if (!is_dict_) return value;
  PyObject* item = PyDict_GetItem(value.ptr(), field.key.ptr());
  return item ? item : Py_None;
}

// The keys themselves are checked as each is looked up.
bool Argument::HasRightKeys(py::handle value) const {
  if (!is_dict_) return true;
  if (value.is_none()) return fields_.empty();
  return PyDict_Check(value.ptr()) && PyDict_GET_SIZE(value.ptr()) == std::ssize(fields_);
}

bool Argument::TryRead(py::handle value, py::ssize_t rows, Arrays& arrays) const {
  if (!HasRightKeys(value)) return false;
  for (const Field& field : fields_) {
    const py::handle array = Find(value, field);
    const bool usable =
        field.Describes(array, {&rows, 1}) || (rows == 1 && field.Describes(array, {}));
    if (!usable) return false;
    arrays.Append(array);
  }
  return true;
}

void Argument::Read(py::handle value, py::ssize_t rows, Arrays& arrays) const {
  const size_t before = arrays.size();
  if (TryRead(value, rows, arrays)) return;
  arrays.Truncate(before);
  // The flags and the action of a single environment are too common for a call into Python.
  if (!is_dict_ && PyLong_Check(value.ptr())) {
    const auto array = py::array::ensure(value);
    if (array && TryRead(array, rows, arrays)) return;
  }
  if (!TryRead(CallPython(conform_, value, py::int_(rows)), rows, arrays)) {
    throw py::type_error(py::str("{} could not be converted to plain arrays").format(name_));
  }
}

void Argument::Borrow(py::handle out, Shape leading, Arrays& arrays) const {
  const py::object value = py::getattr(out, name_);
  if (!HasRightKeys(value)) {
    py::list keys;
    for (const Field& field : fields_) keys.append(field.key);
    throw py::value_error(py::str("out.{} must be a dict with the keys {}").format(name_, keys));
  }
  for (const Field& field : fields_) {
    const py::handle array = Find(value, field);
    if (!field.Describes(array, leading) || !py::reinterpret_borrow<py::array>(array).writeable()) {
      throw py::value_error(
          py::str("out.{}{} is {}; expected a writable, contiguous {} array of shape {}")
              .format(name_, is_dict_ ? py::str("[{!r}]").format(field.key) : py::str(),
                      Summary(array), field.dtype, AsTuple(leading) + AsTuple(field.shape)));
    }
    arrays.Append(array);
  }
}

py::object Argument::Allocate(Shape leading, Arrays& arrays) const {
  const auto allocate = [&](const Field& field) {
    py::object array = Empty(field.dtype, leading, field.shape);
    arrays.Append(array);
    return array;
  };
  if (!is_dict_) return allocate(fields_.front());
  py::dict dict;
  for (const Field& field : fields_) dict[field.key] = allocate(field);
  return dict;
}

}  // namespace fastrl::replay
