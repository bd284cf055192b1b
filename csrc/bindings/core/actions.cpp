// The way of a batch of actions to the environments. It comes at every step, with cold caches,
// where each of the several calls that NumPy would need takes as long as a small network.
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "bindings/core/arrays.h"

namespace fastrl {
namespace {

using Numbers = std::vector<double>;

class ActionConverter {
 public:
  ActionConverter(Numbers low, Numbers high, std::optional<std::vector<int64_t>> starts,
                  const py::array& blank)
      : low_(std::move(low)),
        high_(std::move(high)),
        starts_(std::move(starts)),
        dtype_(blank.dtype()),
        shape_{0} {
    const ArrayArg one("blank", blank);
    const Dtype dtype = one.WithSize(low_.size()).Flat().dtype;
    const bool is_wide = dtype == (starts_ ? Dtype::kI64 : Dtype::kF64);
    if (!is_wide && dtype != (starts_ ? Dtype::kI32 : Dtype::kF32)) {
      throw py::type_error("blank must hold integers with starts, or floats, of 32 or 64 bits");
    }
    if (high_.size() != low_.size() || (starts_ && starts_->size() != low_.size())) {
      throw py::value_error("low, high and starts must have one length");
    }
    is_wide_ = is_wide;
    shape_.insert(shape_.end(), one.shape().begin(), one.shape().end());
  }

  py::object Call(py::handle actions, py::ssize_t rows) {
    if (!ArrayArg::Accepts(actions)) return py::none();
    const ArrayArg given("actions", actions);
    const py::ssize_t expected[] = {rows, std::ssize(low_)};
    const NumericMatrix values = given.Flat();
    const bool is_real = values.dtype >= Dtype::kF16;
    if (!std::ranges::equal(given.shape(), expected) || values.dtype == Dtype::kBool ||
        (starts_ && is_real)) {
      return py::none();
    }
    shape_[0] = rows;
    py::array converted = NewArray(dtype_, shape_);
    void* const out = converted.mutable_data();
    const bool is_sound = starts_ ? (is_wide_ ? Shift<int64_t>(values, out)  //
                                              : Shift<int32_t>(values, out))
                                  : (is_wide_ ? Clip<double>(values, out)  //
                                              : Clip<float>(values, out));
    return is_sound ? py::object(std::move(converted)) : py::none();
  }

 private:
  // Whether `take(index, column, value)` holds for every value. It stops at the first that fails.
  bool All(const NumericMatrix& values, auto take) const {
    return values.Visit([&](const auto* data) {
      for (size_t i = 0, column = 0; i < values.size(); ++i) {
        if (!take(i, column, static_cast<double>(data[i]))) return false;
        if (++column == low_.size()) column = 0;
      }
      return true;
    });
  }

  template <class Out>
  bool Shift(const NumericMatrix& indices, void* out) const {
    return All(indices, [&](size_t i, size_t column, double x) {
      if (!(low_[column] <= x && x <= high_[column] && std::abs(x) < 0x1p53)) return false;
      static_cast<Out*>(out)[i] = Out(uint64_t(int64_t(x)) + uint64_t((*starts_)[column]));
      return true;
    });
  }

  template <class Out>
  bool Clip(const NumericMatrix& values, void* out) const {
    return All(values, [&](size_t i, size_t column, double x) {
      static_cast<Out*>(out)[i] = Out(std::min(std::max(x, low_[column]), high_[column]));
      return std::isfinite(x);
    });
  }

  Numbers low_, high_;
  std::optional<std::vector<int64_t>> starts_;
  py::dtype dtype_;
  std::vector<py::ssize_t> shape_;
  bool is_wide_;
};

py::array BindStretch(py::handle actions, py::handle centre, py::handle half_range) {
  const ArrayArg given("actions", actions);
  const size_t width = ArrayArg("centre", centre).size();
  if (given.shape().empty() || size_t(given.shape().back()) != width) {
    given.RejectShape("a last axis of " + std::to_string(width));
  }
  const double* const centres = ArrayArg("centre", centre).Read<double>();
  const double* const halves = ArrayArg("half_range", half_range).WithSize(width).Read<double>();
  py::array stretched = NewArray(py::dtype::of<double>(), given.shape());
  double* const out = static_cast<double*>(stretched.mutable_data());
  const NumericMatrix values = given.Flat();
  values.Visit([&](const auto* data) {
    for (size_t start = 0; start < values.size(); start += width) {
      for (size_t i = 0; i < width; ++i) {
        out[start + i] = centres[i] + halves[i] * static_cast<double>(data[start + i]);
      }
    }
  });
  return stretched;
}

}  // namespace

void DefineActions(py::module_& module) {
  using namespace py::literals;
  module.def("stretch", BindStretch, "actions"_a, "centre"_a, "half_range"_a);
  // A closure, since calling a method costs a search for its object's type.
  module.def(
      "action_converter",
      [](Numbers low, Numbers high, std::optional<std::vector<int64_t>> starts,
         const py::array& blank) {
        return py::cpp_function([converter = ActionConverter(low, high, starts, blank)](
                                    py::handle actions, py::ssize_t rows) mutable {
          return converter.Call(actions, rows);
        });
      },
      "low"_a, "high"_a, "starts"_a, "blank"_a);
}

}  // namespace fastrl
