// Giving up the GIL, taking it back, and calling Python code, which may do both.
//
// At exit, Python before 3.14 unwinds the stack of a daemon thread that asks for the GIL. The
// destructors on the way would touch Python objects without it, and abort the process.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <concepts>

namespace fastrl::replay {

// Where `call` would unwind the thread, waits for the exit instead, as later versions do.
// It must be one call of Python's C API, with nothing to destroy and nothing else to throw.
template <typename Call>
auto ParkingAtExit(Call call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

inline void TakeGil(PyThreadState* thread) {
  ParkingAtExit([&] { PyEval_RestoreThread(thread); });
}

// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { TakeGil(thread_); }

 private:
  PyThreadState* thread_;
};

// Takes it back for a scope within that one.
class WithGil {
 public:
  explicit WithGil(PyThreadState* thread) { TakeGil(thread); }
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyEval_SaveThread(); }
};

pybind11::object CallPython(pybind11::handle function,
                            const std::derived_from<pybind11::handle> auto&... arguments) {
  PyObject* const pointers[] = {arguments.ptr()...};
  PyObject* result = ParkingAtExit(
      [&] { return PyObject_Vectorcall(function.ptr(), pointers, sizeof...(arguments), nullptr); });
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace fastrl::replay
