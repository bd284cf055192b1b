#include "executor/program.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <string_view>
#include <tuple>

#include "bindings/core/arrays.h"
#include "bindings/core/objects.h"

namespace fastrl {
namespace {

using Sizes = std::vector<size_t>;
using Axes = std::array<size_t, 3>;
using OperandTuple = std::tuple<size_t, size_t, std::string, Axes, Sizes>;
using CallTuple = std::tuple<std::string, Axes, Sizes, std::vector<OperandTuple>>;
using LoopTuple = std::tuple<Sizes, size_t, std::vector<CallTuple>>;

Type ParseType(const std::string& name) {
  // In the order of Type.
  constexpr std::string_view kNames[] = {"float32", "float64", "int64", "int32",    "int16",
                                         "int8",    "uint8",   "bool",  "bfloat16", "float16",
                                         "uint16",  "uint32",  "uint64"};
  const auto found = std::ranges::find(kNames, name);
  if (found == std::end(kNames)) throw py::value_error("no kernel takes the dtype " + name);
  return Type(found - kNames);
}

LoopSpec ParseLoop(const LoopTuple& loop) {
  LoopSpec spec{std::get<0>(loop), std::get<1>(loop), {}};
  for (const auto& [name, sizes, settings, operands] : std::get<2>(loop)) {
    spec.calls.push_back({name, sizes, settings, {}});
    for (const auto& [memory, offset, type, steps, turn_steps] : operands) {
      spec.calls.back().operands.push_back({memory, offset, ParseType(type), steps, turn_steps});
    }
  }
  return spec;
}

// A Program with the arrays that it points into.
struct BoundProgram {
  std::unique_ptr<Program> program;
  std::vector<py::object> arrays;
};

BoundProgram MakeProgram(std::vector<py::object> arrays, size_t scratch_bytes,
                         const std::vector<LoopTuple>& loops, const std::vector<Fork>& forks) {
  std::vector<std::span<char>> memory;
  for (const py::object& array : arrays) {
    const ArrayArg bytes("an array in memory", array);
    memory.emplace_back(reinterpret_cast<char*>(bytes.Write<std::byte>()), bytes.size());
  }
  std::vector<LoopSpec> specs;
  for (const LoopTuple& loop : loops) specs.push_back(ParseLoop(loop));
  return {std::make_unique<Program>(memory, scratch_bytes, specs, forks), std::move(arrays)};
}

// A closure, since calling a method costs a search for its object's type.
py::cpp_function BindStretch(py::object self, size_t first, size_t end) {
  Program* const program = Constructed<BoundProgram>(self).program.get();
  if (first > end || end > program->loops()) {
    throw py::value_error("the program has " + std::to_string(program->loops()) + " loops");
  }
  return py::cpp_function([self, program, first, end] {
    const py::gil_scoped_release unlocked;
    program->Run(first, end);
  });
}

}  // namespace

void DefineProgram(py::module_& module) {
  using namespace py::literals;
  py::class_<BoundProgram>(module, "Program")
      .def(py::init(&MakeProgram), "memory"_a, "scratch_bytes"_a, "loops"_a,
           "forks"_a = py::tuple())
      .def("__reduce__", RefusePickling)
      .def("stretch", BindStretch);
}

}  // namespace fastrl
