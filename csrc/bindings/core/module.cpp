// fastrl._core. Its contract is in fastrl/_core.pyi.
#include <pybind11/pybind11.h>
#include <sched.h>

#include "simd/dispatch.h"

namespace py = pybind11;

namespace fastrl {
void DefineActions(py::module_& module);
void DefineExchange(py::module_& module);
void DefineProgram(py::module_& module);
void DefineReturns(py::module_& module);
void DefineStats(py::module_& module);
}  // namespace fastrl

PYBIND11_MODULE(_core, module) {
  using namespace fastrl;
  UseVariantFromEnvironment();
  module.def("simd_variants", [] {
    py::list names;
    for (const Variant* variant : SupportedVariants()) names.append(variant->name);
    return names;
  });
  module.def("simd_variant", [] { return ActiveVariant().name; });
  module.def("use_simd_variant", UseVariant, py::arg("name"));
  module.def("current_core", [] { return sched_getcpu(); });
  DefineActions(module);
  DefineExchange(module);
  DefineProgram(module);
  DefineReturns(module);
  DefineStats(module);
}
