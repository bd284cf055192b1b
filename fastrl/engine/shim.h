// Hosts the code that AOTInductor writes for an update; see inductor.py.
//
// Torch's own host takes longer to compile than the update does, allocates every buffer on every
// call, and holds the GIL. This one needs only torch's stable C interface, and shares the OpenMP
// threads of Inductor's loops. FASTRL_THREADS is their number.
//
// The generated code makes hundreds of tensors only to find addresses that never change. So with
// FASTRL_REPLAYS, which says that it does nothing else between kernels, the kernels' calls are
// noted the first time, and after that only they are run.
#include <c10/util/generic_math.h>
#include <omp.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// In csrc/dense/product.cpp. They are looked up when the update is loaded, so no path is built in.
extern "C" {
void fastrl_product(const int64_t* sizes, const float* left, const int64_t* left_steps,
                    const float* right, const int64_t* right_steps, const float* bias,
                    const float* activated, int activation, bool bf16, float* out, int part,
                    int parts);
void fastrl_filter_gradient(const int64_t* sizes, const void* images, const void* gradient,
                            bool bf16, float* out, int part, int parts);
}

namespace {

// With less for each thread to do, handing the work over costs more than it saves.
constexpr int64_t kMultiplicationsPerThread = 200'000;

float* Data(AtenTensorHandle tensor) {
  void* data = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &data);
  return static_cast<float*>(data);
}

const int64_t* Sizes(AtenTensorHandle tensor) {
  int64_t* sizes;
  aoti_torch_get_sizes(tensor, &sizes);
  return sizes;
}

std::array<int64_t, 2> Steps(AtenTensorHandle matrix) {
  int64_t* steps;
  aoti_torch_get_strides(matrix, &steps);
  return {steps[0], steps[1]};
}

template <class Work>
void Share(int parts, Work work) {
  if (parts == 1) return work(0);
#pragma omp parallel for num_threads(FASTRL_THREADS)  // A smaller team would end idle threads.
  for (int part = 0; part < parts; ++part) work(part);
}

// A dead unit's optimizer state decays into denormal numbers, on which arithmetic is slow.
void FlushDenormals(bool flush) {
  // A thread that starts during the update restores the default, having saved nothing.
#if defined(__x86_64__)
  thread_local unsigned usual = _MM_MASK_MASK;
  if (flush) usual = _mm_getcsr();
  _mm_setcsr(flush ? usual | 0x8040 : usual);
#elif defined(__aarch64__)
  thread_local uint64_t usual = 0;
  if (flush) asm volatile("mrs %0, fpcr" : "=r"(usual));
  asm volatile("msr fpcr, %0" : : "r"(flush ? usual | 1 << 24 : usual));
#endif
}

void FlushDenormalsOnEveryThread(bool flush) {
  if (FASTRL_THREADS == 1) return FlushDenormals(flush);
#pragma omp parallel num_threads(FASTRL_THREADS)
  FlushDenormals(flush);
}

}  // namespace

namespace torch::aot_inductor {

using DeviceStreamType = void*;

// The generated code is the body of run_impl. Members in lower case are names that it uses.
class AOTInductorModel {
 public:
  AOTInductorModel(AtenTensorHandle* inputs, size_t count)
      : inputs_(inputs, inputs + count), lent_(count), addresses_(count) {}

  // Gives an error's message, or null.
  const char* Run() {
    error_.clear();
    FlushDenormalsOnEveryThread(true);
    try {
      if (CanReplay()) {
        for (const auto& call : calls_) call();
      } else {
        RunAndNote();
      }
    } catch (const std::exception& error) {
      error_ = error.what();
    }
    FlushDenormalsOnEveryThread(false);
    return error_.empty() ? nullptr : error_.c_str();
  }

 private:
  struct AOTInductorModelKernels {};

  bool CanReplay() const {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (Data(inputs_[i]) != addresses_[i]) return false;  // As after `share_memory_`.
    }
    return FASTRL_REPLAYS && has_all_calls_;
  }

  void RunAndNote() {
    has_all_calls_ = false;
    calls_.clear();
    next_buffer_ = 0;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      addresses_[i] = Data(inputs_[i]);
      aoti_torch_new_tensor_handle(inputs_[i], &lent_[i]);
    }
    run_impl(lent_.data(), nullptr, nullptr, nullptr);
    has_all_calls_ = true;
  }

  [[gnu::noinline]] AOTITorchError Call(std::function<void()> call) {
    calls_.emplace_back(std::move(call))();
    return AOTI_TORCH_SUCCESS;
  }

  // Stands before the name of each of Inductor's loops.
  template <class Loop, class... Pointers>
  void CallLoop(Loop loop, Pointers... pointers) {
    Call([=] { loop(pointers...); });
  }

  [[gnu::noinline]] AOTITorchError Multiply(AtenTensorHandle out, AtenTensorHandle left,
                                            AtenTensorHandle right, AtenTensorHandle bias,
                                            AtenTensorHandle activated, int activation, bool bf16) {
    const std::array sizes{Sizes(left)[0], Sizes(left)[1], Sizes(right)[1]};
    // Moving a matrix takes as long as a few multiplications for each of its values.
    const int64_t work = (sizes[0] + 8) * (sizes[1] + 8) * (sizes[2] + 8);
    const int parts = std::clamp<int64_t>(work / kMultiplicationsPerThread, 1, FASTRL_THREADS);
    return Call([=, left = Data(left), left_steps = Steps(left), right = Data(right),
                 right_steps = Steps(right), bias = Data(bias), activated = Data(activated),
                 out = Data(out)] {
      Share(parts, [&](int part) {
        fastrl_product(sizes.data(), left, left_steps.data(), right, right_steps.data(), bias,
                       activated, activation, bf16, out, part, parts);
      });
    });
  }

  AOTITorchError aoti_torch_fastrl_product(AtenTensorHandle out, AtenTensorHandle left,
                                           AtenTensorHandle right, int activation, bool bf16) {
    return Multiply(out, left, right, nullptr, nullptr, activation, bf16);
  }

  AOTITorchError aoti_torch_fastrl_forward(AtenTensorHandle out, AtenTensorHandle left,
                                           AtenTensorHandle right, AtenTensorHandle bias,
                                           int activation, bool bf16) {
    return Multiply(out, left, right, bias, nullptr, activation, bf16);
  }

  AOTITorchError aoti_torch_fastrl_backward(AtenTensorHandle out, AtenTensorHandle left,
                                            AtenTensorHandle right, AtenTensorHandle activated,
                                            int activation, bool bf16) {
    return Multiply(out, left, right, nullptr, activated, activation, bf16);
  }

  // Both tensors have torch's order of sizes, and lie channels last.
  AOTITorchError aoti_torch_fastrl_filter_gradient(AtenTensorHandle out, AtenTensorHandle images,
                                                   AtenTensorHandle gradient, int64_t window,
                                                   int64_t stride, bool bf16) {
    const int64_t* shape = Sizes(images);
    const std::array sizes{shape[0],           shape[2], shape[3], shape[1],
                           Sizes(gradient)[1], window,   stride};
    const int parts = Sizes(out)[0];
    return Call([=, images = Data(images), gradient = Data(gradient), out = Data(out)] {
      Share(parts, [&](int part) {
        fastrl_filter_gradient(sizes.data(), images, gradient, bf16, out, part, parts);
      });
    });
  }

  // Straight-line code that takes far longer to optimise than to run.
  [[gnu::cold]] void run_impl(AtenTensorHandle* input_handles, AtenTensorHandle* output_handles,
                              DeviceStreamType stream, AOTIProxyExecutorHandle proxy_executor);

  // Every call asks for the same buffers in the same order, so the first call's are kept.
  [[gnu::noinline]] AOTITorchError aoti_torch_empty_strided(int64_t rank, const int64_t* sizes,
                                                            const int64_t* steps, int32_t dtype,
                                                            int32_t device, int32_t index,
                                                            AtenTensorHandle* lent) {
    if (next_buffer_ == buffers_.size()) {
      AtenTensorHandle made;
      if (auto error =
              ::aoti_torch_empty_strided(rank, sizes, steps, dtype, device, index, &made)) {
        return error;
      }
      buffers_.emplace_back(made);
    }
    return aoti_torch_new_tensor_handle(buffers_[next_buffer_++], lent);
  }

  // The inputs are the very tensors that were captured.
  static void __check_inputs_outputs(AtenTensorHandle*, AtenTensorHandle*) {}
  static constexpr bool _check_aoti_runtime_check_inputs_env() { return false; }

  const int32_t device_idx_ = -1;
  const std::unique_ptr<AOTInductorModelKernels> kernels_ =
      std::make_unique<AOTInductorModelKernels>();
  std::vector<RAIIAtenTensorHandle> inputs_, buffers_;
  std::vector<AtenTensorHandle> lent_;  // run_impl deletes the handles that it is given.
  size_t next_buffer_ = 0;
  std::vector<std::function<void()>> calls_;
  std::vector<const float*> addresses_;  // Of the inputs, when the calls were noted.
  bool has_all_calls_ = false;
  std::string error_;
};

// What binaries.py calls.
extern "C" {
void* fastrl_open(AtenTensorHandle* inputs, size_t count) {
  return new AOTInductorModel(inputs, count);
}
const char* fastrl_run(AOTInductorModel* model) { return model->Run(); }
void fastrl_close(AOTInductorModel* model) { delete model; }
}

}  // namespace torch::aot_inductor
