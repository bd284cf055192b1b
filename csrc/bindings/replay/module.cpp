#include "bindings/replay/bindings.h"

PYBIND11_MODULE(_replay, module) {
  module.doc() = "The native half of fastrl.buffers, which is the interface to use.";
  fastrl::replay::BindBuffer(module);
  fastrl::replay::BindSumTree(module);
}
