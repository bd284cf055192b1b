// Prints the float32 operations a second that all of the threads reach with nothing but
// multiplications and additions on registers. Its argument is the number of threads.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// Enough chains to hide each operation's latency, and few enough for the registers.
constexpr int kChains = kLanes == 8 ? 12 : 20;
constexpr long kTurns = 200'000'000;
volatile float half = 0.5f;  // The compiler cannot fold what it has to read.

void Spin() {
  const Vector factor = Vector{} + half;
  Vector chains[kChains];
  for (Vector& chain : chains) chain = factor * half;
  for (long turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 20
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  Vector sum{};
  for (const Vector& chain : chains) sum += chain;
  [[maybe_unused]] volatile Vector kept = sum;
}

}  // namespace

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> spinning;
    for (int each = 0; each < threads; ++each) spinning.emplace_back(Spin);
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", 2.0 * kLanes * kChains * kTurns * threads / taken.count());
}
