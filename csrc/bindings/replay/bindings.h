#pragma once

#include <pybind11/pybind11.h>

namespace fastrl::replay {

void BindBuffer(pybind11::module_& module);
void BindSumTree(pybind11::module_& module);

}  // namespace fastrl::replay
