#include <vector>

#include "bindings/replay/arguments.h"
#include "bindings/replay/bindings.h"
#include "bindings/replay/exclusive.h"
#include "replay/errors.h"
#include "replay/sum_tree.h"

namespace fastrl::replay {
namespace {

size_t CheckedCapacity(size_t capacity) {
  if (capacity == 0 || capacity > INT32_MAX) Refuse("capacity must be from 1 to 2**31 - 1");
  return capacity;
}

class BoundSumTree {
 public:
  explicit BoundSumTree(size_t capacity) : tree_(CheckedCapacity(capacity)) {}

  double Total() {
    return exclusive_([&] { return tree_.total(); });
  }

  void Update(py::handle indices, py::handle values) {
    const auto slots = CheckedSlots(indices);
    const auto leaves = CheckedMasses("values", values);
    if (leaves.size() != slots.size()) {
      Refuse("got ", leaves.size(), " values for ", slots.size(), " indices");
    }
    exclusive_([&] { tree_.Update(slots, leaves); });
  }

  py::array Get(py::handle indices) {
    const auto slots = CheckedSlots(indices);
    py::array_t<double> values(std::ssize(slots));
    double* value = values.mutable_data();
    exclusive_([&] {
      for (const Slot slot : slots) *value++ = tree_.leaves()[slot];
    });
    return values;
  }

  // With `relative`, masses are fractions of the total, which another thread may be changing.
  py::array Find(py::handle masses, bool relative) {
    auto remaining = CheckedMasses("masses", masses);
    std::vector<Slot> slots(remaining.size());
    exclusive_([&] {
      if (tree_.total() == 0) Refuse("cannot search a tree whose values are all zero");
      if (relative) {
        for (double& mass : remaining) mass *= tree_.total();
      }
      tree_.Find(remaining, slots);
    });
    py::array_t<int64_t> indices(std::ssize(slots));
    std::ranges::copy(slots, indices.mutable_data());
    return indices;
  }

 private:
  std::vector<Slot> CheckedSlots(py::handle array) const {
    const auto indices = CopyOfIntegers(array);
    for (size_t i = 0; i < indices.size(); ++i) {
      if (indices[i] < 0 || static_cast<size_t>(indices[i]) >= tree_.capacity()) {
        throw py::index_error(
            Sentence("indices[", i, "] is ", indices[i], "; expected 0 to ", tree_.capacity() - 1));
      }
    }
    return {indices.begin(), indices.end()};
  }

  static std::vector<double> CheckedMasses(const char* name, py::handle array) {
    auto masses = CopyOfReals(array);
    const double limit = SumTree::kLargestLeaf;
    for (size_t i = 0; i < masses.size(); ++i) {
      if (!SumTree::IsValidLeaf(masses[i])) {
        Refuse(name, "[", i, "] is ", masses[i], "; expected a number from 0 to ", limit);
      }
    }
    return masses;
  }

  SumTree tree_;
  Exclusive exclusive_;
};

}  // namespace

void BindSumTree(py::module_& module) {
  py::class_<BoundSumTree>(module, "SumTree")
      .def(py::init<size_t>())
      .def("total", &BoundSumTree::Total)
      .def("update", &BoundSumTree::Update)
      .def("get", &BoundSumTree::Get)
      .def("find", &BoundSumTree::Find);
}

}  // namespace fastrl::replay
