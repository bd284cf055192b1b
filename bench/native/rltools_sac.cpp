// RLtools' SAC on its own Pendulum, sized by the macros that begin with WORKLOAD_.
// Prints the seconds that its steps take, each with an update.

// RLtools needs its headers in this order.
// clang-format off
#include <rl_tools/operations/cpu_mux.h>
#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
#include <rl_tools/nn/optimizers/adam/instance/operations_generic.h>
#include <rl_tools/nn/operations_cpu_mux.h>
#include <rl_tools/nn/layers/sample_and_squash/operations_generic.h>
#include <rl_tools/nn_models/mlp/operations_generic.h>
#include <rl_tools/nn_models/sequential/operations_generic.h>
#include <rl_tools/nn/optimizers/adam/operations_generic.h>
#include <rl_tools/rl/algorithms/sac/loop/core/config.h>
#include <rl_tools/rl/algorithms/sac/loop/core/operations_generic.h>
// clang-format on

#include <chrono>
#include <cstdio>

namespace sac = rl_tools::rl::algorithms::sac;
namespace envs = rl_tools::rl::environments;

using Device = rl_tools::devices::DEVICE_FACTORY<>;
using Index = Device::index_t;
using Types = rl_tools::numeric_types::Policy<float>;
using Env = envs::Pendulum<envs::pendulum::Specification<float, Index>>;

struct Settings : sac::loop::core::DefaultParameters<Types, Index, Env> {
  struct SAC_PARAMETERS : sac::DefaultParameters<Types, Index, Env::ACTION_DIM> {
    static constexpr Index ACTOR_BATCH_SIZE = WORKLOAD_BATCH_SIZE,
                           CRITIC_BATCH_SIZE = WORKLOAD_BATCH_SIZE;
  };
  static constexpr Index N_WARMUP_STEPS = WORKLOAD_BATCH_SIZE,
                         STEP_LIMIT = WORKLOAD_BATCH_SIZE + WORKLOAD_STEPS;
  static constexpr Index N_WARMUP_STEPS_ACTOR = WORKLOAD_BATCH_SIZE,
                         N_WARMUP_STEPS_CRITIC = WORKLOAD_BATCH_SIZE;
  static constexpr Index REPLAY_BUFFER_CAP = STEP_LIMIT;
  static constexpr Index ACTOR_HIDDEN_DIM = WORKLOAD_WIDTH,
                         ACTOR_NUM_LAYERS = WORKLOAD_HIDDEN_LAYERS + 1;
  static constexpr Index CRITIC_HIDDEN_DIM = WORKLOAD_WIDTH,
                         CRITIC_NUM_LAYERS = WORKLOAD_HIDDEN_LAYERS + 1;
};
using Loop = sac::loop::core::Config<Types, Index, Device::SPEC::RANDOM::ENGINE<>, Env, Settings>;

int main() {
  Device device;
  Loop::State<Loop> state;
  rl_tools::malloc(device, state);
  rl_tools::init(device, state, 0);
  while (state.step < Settings::N_WARMUP_STEPS) rl_tools::step(device, state);
  const auto start = std::chrono::steady_clock::now();
  while (state.step < Settings::STEP_LIMIT) rl_tools::step(device, state);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", taken.count());
}
