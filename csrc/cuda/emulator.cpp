#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "cuda/queue.h"

namespace fastrl::cuda {
namespace {

std::vector<size_t> ThreadOrder(size_t threads, replay::Random& random) {
  std::vector<size_t> order(threads);
  std::iota(order.begin(), order.end(), 0);
  const uint32_t kind = random.Below(4);
  if (kind == 1) std::ranges::reverse(order);
  for (size_t left = threads; kind >= 2 && left > 1; --left) {
    std::swap(order[left - 1], order[random.Below(static_cast<uint32_t>(left))]);
  }
  return order;
}

}  // namespace

void Emulator::Run(const AnyKernel& kernel) {
  const auto run_grid = [&](const auto& one) {
    for (const size_t thread : ThreadOrder(BlocksOf(one) * kBlockThreads, random_)) {
      RunThread(one, thread / kBlockThreads, thread % kBlockThreads);
    }
  };
  std::visit(run_grid, kernel);
}

}  // namespace fastrl::cuda
