#include <algorithm>
#include <array>
#include <cmath>

#include "bindings/core/arrays.h"
#include "simd/dispatch.h"

namespace fastrl {
namespace {

[[noreturn]] void RejectSetting(const char* name, py::handle value, const char* expected,
                                bool right_type) {
  const std::string message =
      std::string(name) + " is " + std::string(py::repr(value)) + "; expected " + expected;
  if (right_type) throw py::value_error(message);
  throw py::type_error(message);
}

float CheckedNumber(const char* name, py::handle value, double most, const char* expected) {
  const double number = PyFloat_AsDouble(value.ptr());
  const bool is_number = !PyErr_Occurred();
  PyErr_Clear();
  if (!(0 <= number && number <= most)) RejectSetting(name, value, expected, is_number);
  return static_cast<float>(number);
}

float CheckedFraction(const char* name, py::handle value) {
  return CheckedNumber(name, value, 1, "a number from 0 to 1");
}

float CheckedCap(const char* name, py::handle value) {
  return CheckedNumber(name, value, INFINITY, "a number, 0 or more");
}

size_t CheckedCount(const char* name, py::handle value) {
  const py::ssize_t count = PyNumber_AsSsize_t(value.ptr(), nullptr);  // Huge counts saturate.
  const bool is_integer = !PyErr_Occurred();
  PyErr_Clear();
  if (count < 1) RejectSetting(name, value, "an integer, 1 or more", is_integer);
  return count;
}

// Checks each array of a call against the reward's shape.
class RolloutArgs {
 public:
  explicit RolloutArgs(py::handle reward) : reward_("reward", reward) {
    if (shape().size() != 1 && shape().size() != 2) reward_.RejectShape("[T, N] or [T]");
  }

  Shape shape() const { return reward_.shape(); }
  size_t size() const { return reward_.size(); }
  size_t envs() const { return size() == 0 ? 0 : size() / shape()[0]; }

  template <class T>
  const T* Read(const char* name, py::handle array) const {
    const ArrayArg arg(name, array);
    if (!std::ranges::equal(arg.shape(), shape())) {
      arg.RejectShape(Describe(shape()) + ", like reward");
    }
    return arg.Read<T>();
  }

  Rollout With(const float* value, py::handle next_value, py::handle terminated,
               py::handle truncated, py::handle valid) const {
    return {
        .horizon = size() == 0 ? 0 : size() / envs(),
        .envs = envs(),
        .reward = reward_.Read<float>(),
        .value = value,
        .next_value = Read<float>("next_value", next_value),
        .terminated = Read<uint8_t>("terminated", terminated),
        .truncated = Read<uint8_t>("truncated", truncated),
        .valid = valid.is_none() ? nullptr : Read<uint8_t>("valid", valid),
    };
  }

 private:
  ArrayArg reward_;
};

// Runs `kernel` on new arrays and gives them: (advantage, target) or (target,).
//
// They share one allocation with the scratch row, each from the start of a cache line. Two large
// blocks freed together make glibc return the memory, and faulting it back in on the next call
// takes longer than the kernel does.
template <size_t kCount, class Kernel>
std::array<py::array, kCount> Estimate(const RolloutArgs& args, Kernel kernel) {
  constexpr size_t kLine = 64, kLineFloats = kLine / sizeof(float);
  // Arrays a whole number of pages apart would compete for the same cache sets.
  constexpr size_t kGapLines = 17;
  const size_t stride = (args.size() / kLineFloats + kGapLines) * kLineFloats;
  const Output<float> block(kCount * stride + args.envs() + kLineFloats);
  float* start = block.data + -reinterpret_cast<uintptr_t>(block.data) % kLine / sizeof(float);
  float* target = start + (kCount - 1) * stride;
  {
    const ReleaseGilIfLarge unlocked(args.size());
    kernel(Estimates{.advantage = start, .target = target, .scratch = target + stride});
  }
  const auto view = [&](float* data) {
    return NewArray(block.array.dtype(), args.shape(), data, block.array);
  };
  if constexpr (kCount == 2) {
    return {view(start), view(target)};
  } else {
    return {view(target)};
  }
}

py::tuple BindGae(py::handle reward, py::handle value, py::handle next_value, py::handle terminated,
                  py::handle truncated, py::handle valid, py::handle gamma, py::handle lam) {
  const Trace trace{CheckedFraction("gamma", gamma), CheckedFraction("lam", lam)};
  const RolloutArgs args(reward);
  const Rollout rollout =
      args.With(args.Read<float>("value", value), next_value, terminated, truncated, valid);
  const auto [advantage, target] =
      Estimate<2>(args, [&](Estimates out) { ActiveVariant().gae(rollout, trace, out); });
  return py::make_tuple(advantage, target);
}

py::tuple BindVtrace(py::handle reward, py::handle value, py::handle next_value,
                     py::handle log_ratio, py::handle terminated, py::handle truncated,
                     py::handle valid, py::handle gamma, py::handle lam, py::handle max_rho,
                     py::handle max_c) {
  const Trace trace{CheckedFraction("gamma", gamma), CheckedFraction("lam", lam)};
  const float rho_cap = CheckedCap("max_rho", max_rho), c_cap = CheckedCap("max_c", max_c);
  const RolloutArgs args(reward);
  const Rollout rollout =
      args.With(args.Read<float>("value", value), next_value, terminated, truncated, valid);
  const Importance importance{args.Read<float>("log_ratio", log_ratio), rho_cap, c_cap};
  const auto [advantage, target] = Estimate<2>(
      args, [&](Estimates out) { ActiveVariant().vtrace(rollout, trace, importance, out); });
  return py::make_tuple(advantage, target);
}

py::array BindNStepReturns(py::handle reward, py::handle next_value, py::handle terminated,
                           py::handle truncated, py::handle valid, py::handle n, py::handle gamma) {
  const size_t window = CheckedCount("n", n);
  const float discount = CheckedFraction("gamma", gamma);
  const RolloutArgs args(reward);
  const Rollout rollout = args.With(nullptr, next_value, terminated, truncated, valid);
  return Estimate<1>(args, [&](Estimates out) {
    ActiveVariant().n_step_returns(rollout, window, discount, out);
  })[0];
}

// fastrl.returns asks this first, since the same tests in Python cost more than a small kernel.
bool NeedNoConversion(const py::tuple& numbers, py::handle terminated, py::handle truncated,
                      py::handle valid) {
  for (const py::handle array : numbers) {
    if (!ArrayArg::Accepts(array, Dtype::kF32)) return false;
  }
  return ArrayArg::Accepts(terminated, Dtype::kBool) &&
         ArrayArg::Accepts(truncated, Dtype::kBool) &&
         (valid.is_none() || ArrayArg::Accepts(valid, Dtype::kBool));
}

}  // namespace

void DefineReturns(py::module_& module) {
  module.def("gae", BindGae);
  module.def("vtrace", BindVtrace);
  module.def("n_step_returns", BindNStepReturns);
  module.def("need_no_conversion", NeedNoConversion);
}

}  // namespace fastrl
