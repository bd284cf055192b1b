// Device memory belongs to torch and arrives as addresses, which nothing here can check. That is
// the job of fastrl/cuda, the only caller. Launches return at once, so they keep the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>
#include <vector>

#include "cuda/queue.h"
#include "cuda/replay.h"

namespace fastrl::cuda {
namespace {

namespace py = pybind11;

using Address = uintptr_t;  // Zero for an array that is absent.

template <class T>
T* At(Address address) {
  return reinterpret_cast<T*>(address);
}

// reward, value, next_value, log_ratio, terminated, truncated, valid.
using RolloutAddresses = std::array<Address, 7>;

Rollout RolloutAt(size_t horizon, size_t envs, const RolloutAddresses& in) {
  return {horizon,
          envs,
          At<float>(in[0]),
          At<float>(in[1]),
          At<float>(in[2]),
          At<uint8_t>(in[4]),
          At<uint8_t>(in[5]),
          At<uint8_t>(in[6])};
}

void BindGae(Queue& queue, size_t horizon, size_t envs, const RolloutAddresses& in,
             Address advantage, Address target, float gamma, float lam) {
  queue.Run(Advantages<false>{
      RolloutAt(horizon, envs, in), {gamma, lam}, {}, At<float>(advantage), At<float>(target)});
}

void BindVtrace(Queue& queue, size_t horizon, size_t envs, const RolloutAddresses& in,
                Address advantage, Address target, float gamma, float lam, float max_rho,
                float max_c) {
  const Importance importance{At<float>(in[3]), max_rho, max_c};
  const Trace trace{gamma, lam};
  queue.Run(Advantages<true>{RolloutAt(horizon, envs, in), trace, importance, At<float>(advantage),
                             At<float>(target)});
}

void BindNStepReturns(Queue& queue, size_t horizon, size_t envs, const RolloutAddresses& in,
                      Address target, size_t n, float gamma) {
  queue.Run(NStepReturns{RolloutAt(horizon, envs, in), n, gamma, At<float>(target)});
}

// The structs of replay/layout.h cross Python as the numbers of their members.
template <size_t kCount>
using Records = std::vector<std::array<size_t, kCount>>;

Replay MakeReplay(const Records<3>& tables, const Records<6>& fields, Address saved, Address fault,
                  Address scratch, Address nodes, Address claims, uint32_t capacity,
                  uint32_t n_step, double gamma, float alpha, float eps) {
  Replay made{{{},
               SumTree::Over(At<double>(nodes), capacity),
               At<SavedState>(saved),
               At<Fault>(fault),
               At<Scratch>(scratch),
               At<uint32_t>(claims)},
              {},
              {},
              gamma,
              alpha,
              eps};
  for (const auto [chunks, item_bytes, chunk_bits] : tables) {
    made.tables.push_back({At<std::byte*>(chunks), item_bytes, static_cast<int>(chunk_bits)});
  }
  for (const auto [table, from_window_end, frame_ids_offset, depth, offset, bytes] : fields) {
    made.fields.push_back({table, from_window_end != 0, frame_ids_offset, depth, offset, bytes});
  }
  made.sampler.ring = {made.tables.at(replay::kRowTable), &made.sampler.scratch->fill, capacity,
                       n_step};
  return made;
}

void BindApply(const Replay& self, Queue& queue, Address packet, const Records<4>& records,
               int64_t added) {
  std::vector<replay::Section> sections;
  for (const auto [table, count, indices_offset, items_offset] : records) {
    sections.push_back({table, count, indices_offset, items_offset});
  }
  self.Apply(queue, At<std::byte>(packet), sections, added);
}

// `out` is the fields' arrays, then reward, discount, weight and id.
void BindSample(const Replay& self, Queue& queue, size_t batches, size_t batch_size,
                const std::vector<Address>& out, Address beta_address, float beta) {
  const size_t count = self.fields.size();
  if (out.size() != count + 4) throw py::value_error("expected an address for each array");
  std::vector<std::byte*> fields(count);
  for (size_t i = 0; i < count; ++i) fields[i] = At<std::byte>(out[i]);
  self.Sample(queue,
              {batches, batch_size, fields, At<float>(out[count]), At<float>(out[count + 1]),
               At<float>(out[count + 2]), At<int64_t>(out[count + 3])},
              {At<float>(beta_address), beta});
}

void BindUpdate(const Replay& self, Queue& queue, Address ids, Address priorities, uint32_t count) {
  self.UpdatePriorities(queue, At<int64_t>(ids), At<float>(priorities), count);
}

size_t TreeNodes(uint32_t leaves) {
  const SumTree tree = SumTree::Over(nullptr, leaves);
  return tree.start[tree.levels];
}

void Define(py::module_& module) {
  module.doc() = "The CUDA kernels, for fastrl.cuda alone: addresses are taken on trust.";
  module.attr("TOOLKIT") = FASTRL_CUDA_TOOLKIT;
  module.attr("SCRATCH_BYTES") = sizeof(Scratch);
  py::class_<Queue>(module, "Queue");
  py::class_<Stream, Queue>(module, "Stream").def(py::init<uintptr_t>());
  py::class_<Emulator, Queue>(module, "Emulator").def(py::init<uint64_t>());
  py::class_<Replay>(module, "Replay")
      .def(py::init(&MakeReplay))
      .def("apply", BindApply)
      .def("sum_leaves", &Replay::SumLeaves)
      .def("sample", BindSample)
      .def("update_priorities", BindUpdate);
  module.def("load_kernels", LoadKernels);
  module.def("tree_nodes", TreeNodes);
  module.def("gae", BindGae);
  module.def("vtrace", BindVtrace);
  module.def("n_step_returns", BindNStepReturns);
}

}  // namespace
}  // namespace fastrl::cuda

PYBIND11_MODULE(_cuda, module) { fastrl::cuda::Define(module); }
