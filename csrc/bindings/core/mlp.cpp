#include "dense/mlp.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <limits>

#include "bindings/core/arrays.h"
#include "bindings/core/objects.h"
#include "dense/heads.h"

namespace fastrl {
namespace {

using std::to_string;

// A tuple, so that the arrays outlive a change that another thread makes to the caller's list.
py::tuple Snapshot(const char* name, py::handle arrays) {
  if (py::isinstance<py::array>(arrays) || !PySequence_Check(arrays.ptr())) {
    throw py::type_error(std::string(name) + " has type " + Py_TYPE(arrays.ptr())->tp_name +
                         "; expected a list of arrays");
  }
  return py::reinterpret_borrow<py::object>(arrays);
}

Activation ParseActivation(const std::string& name) {
  if (name == "none") return Activation::kNone;
  if (name == "tanh") return Activation::kTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "elu") return Activation::kElu;
  throw py::value_error("activations holds '" + name + "'; expected none, tanh, relu or elu");
}

size_t CheckedSum(const std::vector<int64_t>& sizes) {
  size_t sum = 0;
  for (const int64_t size : sizes) {
    if (size < 1 || size > INT32_MAX) {
      throw py::value_error("sizes holds " + to_string(size) + "; expected 1 to 2**31 - 1");
    }
    sum += size;
  }
  return sum;
}

std::vector<Layer> CheckedLayers(const py::tuple& weights, const py::tuple& biases,
                                 const std::vector<std::string>& activations) {
  const size_t depth = weights.size();
  if (depth == 0 || biases.size() != depth || activations.size() != depth) {
    throw py::value_error("got " + to_string(depth) + " weights, " + to_string(biases.size()) +
                          " biases and " + to_string(activations.size()) +
                          " activations; expected one of each per layer, and at least one layer");
  }
  std::vector<Layer> layers;
  for (size_t i = 0; i < depth; ++i) {
    const std::string weight_name = "weights[" + to_string(i) + "]";
    const std::string bias_name = "biases[" + to_string(i) + "]";
    const ArrayArg weight(weight_name.c_str(), weights[i]), bias(bias_name.c_str(), biases[i]);
    if (weight.shape().size() != 2 || weight.size() == 0)
      weight.RejectShape("[out, in], not empty");
    const size_t outputs = weight.shape()[0],
                 inputs = i ? layers.back().outputs : weight.shape()[1];
    layers.push_back({weight.WithShape({outputs, inputs}).Read<float>(),
                      bias.WithShape({outputs}).Read<float>(), inputs, outputs,
                      ParseActivation(activations[i])});
  }
  return layers;
}

Encoding CheckedEncoding(size_t width, py::handle mean, py::handle scale, float limit,
                         const std::vector<int64_t>& sizes, const std::vector<int64_t>& starts) {
  if (sizes.size() != starts.size()) {
    throw py::value_error("got " + to_string(sizes.size()) + " sizes and " +
                          to_string(starts.size()) + " starts; expected one of each per category");
  }
  const size_t one_hots = CheckedSum(sizes);
  if (one_hots > width) {
    throw py::value_error("sizes add up to " + to_string(one_hots) +
                          ", but the first layer has only " + to_string(width) + " inputs");
  }
  if (!(limit >= 0)) throw py::value_error("limit is " + to_string(limit) + "; expected 0 or more");
  if (mean.is_none() != scale.is_none())
    throw py::value_error("give both mean and scale, or neither");

  Encoding encoding;
  encoding.numbers = width - one_hots;
  encoding.mean = ReadOptional<float>("mean", mean, {encoding.numbers});
  encoding.scale = ReadOptional<float>("scale", scale, {encoding.numbers});
  encoding.limit = limit;
  for (size_t i = 0; i < sizes.size(); ++i) {
    encoding.categories.push_back({static_cast<size_t>(sizes[i]), starts[i]});
  }
  return encoding;
}

// An Mlp with the arrays that it points into.
struct BoundMlp {
  Mlp mlp;
  py::tuple arrays;
};

BoundMlp MakeMlp(py::handle weight_list, py::handle bias_list,
                 const std::vector<std::string>& activations, py::handle mean, py::handle scale,
                 float limit, const std::vector<int64_t>& sizes,
                 const std::vector<int64_t>& starts) {
  const py::tuple weights = Snapshot("weights", weight_list),
                  biases = Snapshot("biases", bias_list);
  std::vector<Layer> layers = CheckedLayers(weights, biases, activations);
  Encoding encoding = CheckedEncoding(layers[0].inputs, mean, scale, limit, sizes, starts);
  return {Mlp(std::move(layers), std::move(encoding)),
          py::make_tuple(weights, biases, mean, scale)};
}

// One call's inputs, checked against the network.
class Batch {
 public:
  Batch(const Mlp& mlp, py::handle inputs) : mlp_(mlp), arrays_(Snapshot("inputs", inputs)) {
    size_t columns = 0;
    for (const py::handle array : arrays_) {
      const ArrayArg input("an array in inputs", array);
      matrices_.push_back(input.Rows());
      if (matrices_.back().rows != rows())
        input.RejectShape(to_string(rows()) + " rows, like the first");
      // Empty arrays can be wide enough to overflow the sum.
      columns = std::min<size_t>(columns + matrices_.back().columns, INT64_MAX);
    }
    if (columns != mlp.input_columns()) {
      throw py::value_error("inputs have " + to_string(columns) + " columns in all; expected " +
                            to_string(mlp.input_columns()));
    }
  }

  size_t rows() const { return matrices_.front().rows; }

  template <class Consumer>
  void Run(Consumer consume) const {
    const py::gil_scoped_release unlocked;
    mlp_.Run(matrices_, consume);
  }

 private:
  const Mlp& mlp_;
  py::tuple arrays_;
  std::vector<NumericMatrix> matrices_;
};

template <class T>
const T* Advance(const T* optional, size_t count) {
  return optional ? optional + count : nullptr;
}

py::array BindForward(py::handle self, py::handle inputs) {
  const Mlp& mlp = Constructed<BoundMlp>(self).mlp;
  const Batch batch(mlp, inputs);
  const size_t width = mlp.outputs();
  const Output<float> result(batch.rows(), width);
  batch.Run([&](size_t row, const float* outputs) {
    std::copy_n(outputs, width, result.data + row * width);
  });
  return result.array;
}

py::tuple BindActCategorical(py::handle self, py::handle inputs, const std::vector<int64_t>& sizes,
                             py::handle mask, py::handle noise) {
  const Mlp& mlp = Constructed<BoundMlp>(self).mlp;
  const Batch batch(mlp, inputs);
  const size_t width = mlp.outputs(), choices = sizes.size();
  if (const size_t sum = CheckedSum(sizes); sum != width) {
    throw py::value_error("sizes add up to " + to_string(sum) + "; expected the network's " +
                          to_string(width) + " outputs");
  }
  const uint8_t* allowed = ReadOptional<uint8_t>("mask", mask, {batch.rows(), width});
  const float* uniform = ReadOptional<float>("noise", noise, {batch.rows(), choices});
  const Output<int64_t> indices(batch.rows(), choices);
  const Output<float> log_prob(batch.rows());
  batch.Run([&](size_t row, const float* logits) {
    log_prob.data[row] = 0;
    for (size_t k = 0, first = 0; k < choices; first += sizes[k++]) {
      log_prob.data[row] +=
          SampleCategorical(logits + first, sizes[k], Advance(allowed, row * width + first),
                            Advance(uniform, row * choices + k), indices.data + row * choices + k);
    }
  });
  return py::make_tuple(indices.array, log_prob.array);
}

py::tuple BindActGaussian(py::handle self, py::handle inputs, py::handle log_std,
                          py::handle noise) {
  const Mlp& mlp = Constructed<BoundMlp>(self).mlp;
  const Batch batch(mlp, inputs);
  const size_t width = mlp.outputs();
  const GaussianHead head({ArrayArg("log_std", log_std).WithSize(width).Read<float>(), width});
  const float* normal = ReadOptional<float>("noise", noise, {batch.rows(), width});
  const Output<float> action(batch.rows(), width), log_prob(batch.rows());
  batch.Run([&](size_t row, const float* mean) {
    log_prob.data[row] = head.Sample(mean, Advance(normal, row * width), action.data + row * width);
  });
  return py::make_tuple(action.array, log_prob.array);
}

py::tuple BindActSquashed(py::handle self, py::handle inputs, std::pair<float, float> log_std_range,
                          py::handle noise) {
  const Mlp& mlp = Constructed<BoundMlp>(self).mlp;
  const Batch batch(mlp, inputs);
  if (mlp.outputs() % 2) {
    throw py::value_error("the network has " + to_string(mlp.outputs()) +
                          " outputs; expected an even number, a mean and a deviation per action");
  }
  const float low = log_std_range.first, high = log_std_range.second;
  if (!(low <= high)) {
    throw py::value_error("log_std_range is (" + to_string(low) + ", " + to_string(high) +
                          "); expected (low, high)");
  }
  const size_t width = mlp.outputs() / 2;
  const float* normal = ReadOptional<float>("noise", noise, {batch.rows(), width});
  const Output<float> action(batch.rows(), width), log_prob(batch.rows());
  batch.Run([&](size_t row, const float* outputs) {
    log_prob.data[row] = SampleSquashed(outputs, width, low, high, Advance(normal, row * width),
                                        action.data + row * width);
  });
  return py::make_tuple(action.array, log_prob.array);
}

}  // namespace

void DefineMlp(py::module_& module) {
  using namespace py::literals;
  py::class_<BoundMlp>(module, "Mlp")
      .def(py::init(&MakeMlp), "weights"_a, "biases"_a, "activations"_a, py::kw_only(),
           "mean"_a = py::none(), "scale"_a = py::none(),
           "limit"_a = std::numeric_limits<float>::infinity(), "sizes"_a = py::tuple(),
           "starts"_a = py::tuple())
      .def("__reduce__", RefusePickling)
      .def("forward", BindForward, "inputs"_a)
      .def("act_categorical", BindActCategorical, "inputs"_a, "sizes"_a, "mask"_a, "noise"_a)
      .def("act_gaussian", BindActGaussian, "inputs"_a, "log_std"_a, "noise"_a)
      .def("act_squashed", BindActSquashed, "inputs"_a, "log_std_range"_a, "noise"_a);
}

}  // namespace fastrl
