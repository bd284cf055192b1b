// From Python values to checked pointers. Everything here needs the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fastrl::replay {

namespace py = pybind11;

using Shape = std::span<const py::ssize_t>;

// Copies of contiguous arrays. Another thread could change the original after it has been checked.
std::vector<int64_t> CopyOfIntegers(py::handle array);  // From int64.
std::vector<double> CopyOfReals(py::handle array);      // From float32 or float64.

// A float or a contiguous float64 array as float32, if that can hold it. Anything else as it is.
// Most environments give such rewards, which makes them too common for a call into Python.
py::object RoundedIfFloat64(py::handle value);

// The arrays of one call, kept alive while the GIL is released.
class Arrays {
 public:
  explicit Arrays(size_t count);

  size_t size() const { return data_.size(); }
  std::byte* const* from(size_t index) const { return data_.data() + index; }
  template <typename T>
  T* at(size_t index) const {
    return reinterpret_cast<T*>(data_[index]);
  }

  void Append(py::handle array);
  void Truncate(size_t count);

 private:
  std::vector<py::object> owners_;
  std::vector<std::byte*> data_;
};

// One argument of add, or attribute of a batch: an array, or a dict of arrays.
// It mirrors a Field or a FieldDict of fastrl/buffers/schema.py.
class Argument {
 public:
  struct Field {
    py::object key;  // None unless the argument is a dict.
    py::dtype dtype;
    std::vector<py::ssize_t> shape;
    size_t bytes;

    bool Describes(py::handle value, Shape leading) const;
  };

  explicit Argument(py::handle description);

  const std::vector<Field>& fields() const { return fields_; }

  // Appends the arrays of an input with `rows` rows. Any that is not usable as it stands goes
  // through the description's `conform`, which converts it or raises.
  void Read(py::handle value, py::ssize_t rows, Arrays& arrays) const;

  // Appends the arrays of out.<name>, which must be usable as they stand.
  void Borrow(py::handle out, Shape leading, Arrays& arrays) const;

  // Appends new arrays, and returns them as the batch's attribute.
  py::object Allocate(Shape leading, Arrays& arrays) const;

 private:
  py::handle Find(py::handle value, const Field& field) const;
  bool HasRightKeys(py::handle value) const;
  bool TryRead(py::handle value, py::ssize_t rows, Arrays& arrays) const;

  py::str name_;
  py::object conform_;
  bool is_dict_;
  std::vector<Field> fields_;
};

}  // namespace fastrl::replay
