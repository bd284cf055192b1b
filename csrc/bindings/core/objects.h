// Closes two ways in which pybind11 lets Python crash on a native object.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace fastrl {

namespace py = pybind11;

// The object behind `self`. Asked for a T&, pybind11 gives raw memory if __init__ never ran.
template <class T>
T& Constructed(py::handle self) {
  static const py::detail::type_info* const info = py::detail::get_type_info(typeid(T));
  if (PyObject_TypeCheck(self.ptr(), info->type)) {
    auto* const instance = reinterpret_cast<py::detail::instance*>(self.ptr());
    const py::detail::value_and_holder held = instance->get_value_and_holder(info);
    if (held.holder_constructed()) return *held.value_ptr<T>();
  }
  throw py::type_error("self is not an object that this class's __init__ has set up");
}

// Serves as __reduce__. Without one, pickle's protocols 0 and 1 abort the process.
[[noreturn]] inline void RefusePickling(py::handle self) {
  throw py::type_error(std::string("cannot pickle or copy a ") + Py_TYPE(self.ptr())->tp_name);
}

}  // namespace fastrl
