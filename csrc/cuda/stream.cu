// The only file that nvcc compiles, and the only one that calls CUDA.
#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>

#include "cuda/queue.h"

namespace fastrl::cuda {
namespace {

// __grid_constant__ lets threads index the kernel's arrays without each making a copy.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads) RunGrid(const __grid_constant__ Kernel kernel) {
  RunThread(kernel, blockIdx.x, threadIdx.x);
}

template <class Kernel>
cudaError_t Launch(Kernel kernel, cudaStream_t stream) {
  static_assert(sizeof kernel <= 4096, "older GPUs take no more in arguments");
  const size_t blocks = BlocksOf(kernel);
  if (blocks == 0) return cudaSuccess;
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  void* arguments[] = {&kernel};
  return cudaLaunchKernel(RunGrid<Kernel>, dim3(static_cast<unsigned>(blocks)), dim3(kBlockThreads),
                          arguments, 0, stream);
}

template <class... Kernels>
cudaError_t LoadEach(const std::variant<Kernels...>*) {
  cudaFuncAttributes attributes;
  for (const cudaError_t status : {cudaFuncGetAttributes(&attributes, RunGrid<Kernels>)...}) {
    if (status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace

void Stream::Run(const AnyKernel& kernel) {
  const auto stream = reinterpret_cast<cudaStream_t>(handle_);
  const cudaError_t status =
      std::visit([&](const auto& one) { return Launch(one, stream); }, kernel);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA refused a kernel: ") + cudaGetErrorString(status));
  }
}

std::string LoadKernels() {
  const cudaError_t status = LoadEach(static_cast<const AnyKernel*>(nullptr));
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace fastrl::cuda
