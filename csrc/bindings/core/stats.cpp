#include "bindings/core/arrays.h"
#include "bindings/core/objects.h"
#include "stats/episode_tracker.h"
#include "stats/guards.h"
#include "stats/moments.h"

namespace fastrl {
namespace {

int64_t BindFirstNonFinite(py::handle values) {
  const NumericMatrix matrix = ArrayArg("values", values).Flat();
  const ReleaseGilIfLarge unlocked(matrix.size());
  return FirstNonFinite(matrix);
}

int64_t BindFirstOutOfRange(py::handle values, py::handle low, py::handle high) {
  const NumericMatrix matrix = ArrayArg("values", values).Rows();
  const double* lows = ArrayArg("low", low).WithSize(matrix.columns).Read<double>();
  const double* highs = ArrayArg("high", high).WithSize(matrix.columns).Read<double>();
  const ReleaseGilIfLarge unlocked(matrix.size());
  return FirstOutOfRange(matrix, lows, highs);
}

void BindUpdateMoments(py::handle moments, py::handle values, py::handle valid) {
  const NumericMatrix matrix = ArrayArg("values", values).Rows();
  const size_t columns = matrix.columns;
  double* state = ArrayArg("moments", moments).WithShape({3, columns}).Write<double>();
  const uint8_t* row_is_valid = ReadOptional<uint8_t>("valid", valid, {matrix.rows});
  const ReleaseGilIfLarge unlocked(matrix.size());
  UpdateMoments({state, state + columns, state + 2 * columns}, matrix, row_is_valid);
}

EpisodeTracker MakeTracker(int64_t num_envs, bool resets_at_once) {
  if (num_envs < 1 || num_envs > INT32_MAX) {
    throw py::value_error("num_envs is " + std::to_string(num_envs) + "; expected 1 to 2**31 - 1");
  }
  return EpisodeTracker(num_envs, resets_at_once);
}

std::span<const int64_t> CheckedEnvIds(py::handle env_ids, size_t num_envs) {
  const ArrayArg array("env_ids", env_ids);
  const NumericMatrix flat = array.WithShape({array.size()}).Flat();
  if (flat.dtype != Dtype::kI64) throw py::type_error("env_ids must be int64");
  const std::span ids(static_cast<const int64_t*>(flat.data), flat.size());
  for (const int64_t id : ids) {
    if (static_cast<size_t>(id) >= num_envs) {
      throw py::value_error("env_ids holds " + std::to_string(id) + "; expected 0 to " +
                            std::to_string(num_envs - 1));
    }
  }
  return ids;
}

// The tracker's methods keep the GIL, which is what serialises them.
py::tuple BindRecord(py::handle self, py::handle reward, py::handle terminated,
                     py::handle truncated, py::handle score, py::handle game_over,
                     py::handle env_ids) {
  auto& tracker = Constructed<EpisodeTracker>(self);
  std::span<const int64_t> ids;
  if (!env_ids.is_none()) ids = CheckedEnvIds(env_ids, tracker.num_envs());
  const size_t rows = env_ids.is_none() ? tracker.num_envs() : ids.size();
  const EpisodeTracker::Step step{
      .rows = rows,
      .env_ids = ids.data(),
      .reward = ArrayArg("reward", reward).WithShape({rows}).Write<float>(),
      .terminated = ArrayArg("terminated", terminated).WithShape({rows}).Read<uint8_t>(),
      .truncated = ArrayArg("truncated", truncated).WithShape({rows}).Read<uint8_t>(),
      .score = ReadOptional<float>("score", score, {rows}),
      .game_over = ReadOptional<uint8_t>("game_over", game_over, {rows}),
  };
  const Output<bool> valid(rows);
  const auto counts = tracker.Record(step, reinterpret_cast<uint8_t*>(valid.data));
  return py::make_tuple(valid.array, counts.valid_rows, counts.finished_episodes);
}

py::list BindPopFinished(py::handle self) {
  py::list episodes;
  for (const auto& [env, total, length] : Constructed<EpisodeTracker>(self).PopFinished()) {
    episodes.append(py::make_tuple(env, total, length));
  }
  return episodes;
}

void BindFollowMoments(py::handle moments, double eps, py::handle mean, py::handle scale) {
  const size_t columns = ArrayArg("mean", mean).Rows().size();
  double* state = ArrayArg("moments", moments).WithShape({3, columns}).Write<double>();
  FollowMoments({state, state + columns, state + 2 * columns}, columns, eps,
                ArrayArg("mean", mean).WithSize(columns).Write<float>(),
                ArrayArg("scale", scale).WithSize(columns).Write<float>());
}

}  // namespace

void DefineStats(py::module_& module) {
  using namespace py::literals;
  module.def("first_non_finite", BindFirstNonFinite, "values"_a);
  module.def("first_out_of_range", BindFirstOutOfRange, "values"_a, "low"_a, "high"_a);
  module.def("update_moments", BindUpdateMoments, "moments"_a, "values"_a, "valid"_a = py::none());
  module.def("follow_moments", BindFollowMoments, "moments"_a, "eps"_a, "mean"_a, "scale"_a);
  py::class_<EpisodeTracker>(module, "EpisodeTracker")
      .def(py::init(&MakeTracker), "num_envs"_a, "resets_at_once"_a = false)
      .def("__reduce__", RefusePickling)
      .def("record", BindRecord, "reward"_a, "terminated"_a, "truncated"_a, "score"_a = py::none(),
           "game_over"_a = py::none(), "env_ids"_a = py::none())
      .def("pop_finished", BindPopFinished)
      .def("restart", [](py::handle self) { Constructed<EpisodeTracker>(self).Restart(); });
}

}  // namespace fastrl
