// Hosts the code that AOTInductor writes for an update; see inductor.py.
//
// Torch's own host takes longer to compile than the update does, allocates every buffer on every
// call, and holds the GIL. This one needs only torch's stable C interface, and shares the OpenMP
// threads of Inductor's loops. FASTRL_THREADS is their number.
#include <c10/util/generic_math.h>
#include <omp.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include <algorithm>
#include <array>
#include <optional>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// In csrc/dense/product.cpp. It is looked up when the update is loaded, so no path is built in.
extern "C" void fastrl_multiply(const int64_t* sizes, const float* left, const int64_t* left_steps,
                                const float* right, const int64_t* right_steps, const float* bias,
                                const float* activated, int activation, float* out, int part,
                                int parts);

namespace {

// With less for each thread to do, handing the work over costs more than it saves.
constexpr int64_t kMultiplicationsPerThread = 200'000;

float* Data(AtenTensorHandle tensor) {
  void* data = nullptr;
  if (tensor) aoti_torch_get_data_ptr(tensor, &data);
  return static_cast<float*>(data);
}

[[gnu::noinline]] AOTITorchError Multiply(AtenTensorHandle out, AtenTensorHandle left,
                                          AtenTensorHandle right, AtenTensorHandle bias,
                                          AtenTensorHandle activated, int activation) {
  int64_t *left_sizes, *right_sizes, *left_steps, *right_steps;
  aoti_torch_get_sizes(left, &left_sizes);
  aoti_torch_get_sizes(right, &right_sizes);
  aoti_torch_get_strides(left, &left_steps);
  aoti_torch_get_strides(right, &right_steps);
  const int64_t sizes[] = {left_sizes[0], left_sizes[1], right_sizes[1]};
  const auto multiply = [&](int part, int parts) {
    fastrl_multiply(sizes, Data(left), left_steps, Data(right), right_steps, Data(bias),
                    Data(activated), activation, Data(out), part, parts);
  };
  // Moving a matrix takes as long as a few multiplications for each of its values.
  const int64_t work = (sizes[0] + 8) * (sizes[1] + 8) * (sizes[2] + 8);
  const int parts = std::min<int64_t>(FASTRL_THREADS, work / kMultiplicationsPerThread);
  if (parts <= 1) {
    multiply(0, 1);
  } else {
#pragma omp parallel for num_threads(FASTRL_THREADS)  // A smaller team would end idle threads.
    for (int part = 0; part < parts; ++part) multiply(part, parts);
  }
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError aoti_torch_fastrl_product(AtenTensorHandle out, AtenTensorHandle left,
                                         AtenTensorHandle right, int activation) {
  return Multiply(out, left, right, nullptr, nullptr, activation);
}

AOTITorchError aoti_torch_fastrl_forward(AtenTensorHandle out, AtenTensorHandle left,
                                         AtenTensorHandle right, AtenTensorHandle bias,
                                         int activation) {
  return Multiply(out, left, right, bias, nullptr, activation);
}

AOTITorchError aoti_torch_fastrl_backward(AtenTensorHandle out, AtenTensorHandle left,
                                          AtenTensorHandle right, AtenTensorHandle activated,
                                          int activation) {
  return Multiply(out, left, right, nullptr, activated, activation);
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
      : inputs_(inputs, inputs + count), lent_(count) {}

  // Gives an error's message, or null.
  const char* Run() {
    next_buffer_ = 0;
    error_.clear();
    FlushDenormalsOnEveryThread(true);
    try {
      for (size_t i = 0; i < lent_.size(); ++i) aoti_torch_new_tensor_handle(inputs_[i], &lent_[i]);
      run_impl(lent_.data(), nullptr, nullptr, nullptr);
    } catch (const std::exception& error) {
      error_ = error.what();
    }
    FlushDenormalsOnEveryThread(false);
    return error_.empty() ? nullptr : error_.c_str();
  }

 private:
  struct AOTInductorModelKernels {};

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
