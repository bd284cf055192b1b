#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/replay/arguments.h"
#include "bindings/replay/bindings.h"
#include "bindings/replay/exclusive.h"
#include "bindings/replay/gil.h"
#include "replay/buffer.h"
#include "replay/errors.h"

namespace fastrl::replay {
namespace {

// The fields that the user shapes come first, in the order of Columns.
enum Name {
  kObs,
  kNextObs,
  kAction,
  kExtras,
  kNextExtras,  //
  kReward,
  kDiscount,
  kWeight,
  kId,  // With the above, a Batch.
  kTerminated,
  kTruncated,
  kMask,  // With the above, a SequenceBatch.
  kValid,
  kNameCount
};
constexpr std::array<const char*, kNameCount> kNames = {
    "obs",    "next_obs", "action",     "extras",    "next_extras", "reward", "discount",
    "weight", "id",       "terminated", "truncated", "mask",        "valid"};

// Argument descriptions by name, as fastrl/buffers/schema.py makes them.
std::vector<Argument> ParseArguments(const py::dict& descriptions) {
  std::vector<Argument> arguments;
  for (const char* name : kNames) arguments.emplace_back(descriptions[name]);
  return arguments;
}

std::vector<size_t> FieldBytes(const Argument& argument) {
  std::vector<size_t> bytes;
  for (const auto& field : argument.fields()) bytes.push_back(field.bytes);
  return bytes;
}

// The native code writes through pointers on the strength of these sizes.
Layout CheckedLayout(const std::vector<Argument>& arguments, const std::vector<uint32_t>& depths) {
  const auto obs_bytes = FieldBytes(arguments[kObs]);
  bool consistent =
      obs_bytes == FieldBytes(arguments[kNextObs]) && obs_bytes.size() == depths.size();
  for (int name = kReward; name < kNameCount; ++name) {
    const size_t bytes = name == kId ? sizeof(int64_t) : name < kId ? sizeof(float) : 1;
    consistent &= FieldBytes(arguments[name]) == std::vector{bytes};
  }
  Layout layout{{}, FieldBytes(arguments[kAction]), FieldBytes(arguments[kNextExtras])};
  for (const size_t bytes : FieldBytes(arguments[kExtras])) layout.step_bytes.push_back(bytes);
  for (size_t key = 0; consistent && key < depths.size(); ++key) {
    consistent = depths[key] > 0 && obs_bytes[key] % depths[key] == 0;
    if (consistent) layout.obs.push_back({obs_bytes[key] / depths[key], depths[key]});
  }
  if (!consistent) Refuse("the descriptions of the arguments contradict each other");
  return layout;
}

// NumPy is not left to copy, as it would give up the GIL to do so: see gil.h.
template <typename T>
py::array ToArray(const std::vector<T>& values, const py::dtype& dtype) {
  const auto bytes = static_cast<py::ssize_t>(values.size() * sizeof(T));
  py::array array(dtype, std::vector{bytes / dtype.itemsize()});
  std::ranges::copy(values, static_cast<T*>(array.mutable_data()));
  return array;
}

class BoundBuffer {
 public:
  BoundBuffer(std::vector<Argument> arguments, py::object batch_type, BufferConfig config)
      : arguments_(std::move(arguments)),
        batch_type_(std::move(batch_type)),
        config_(std::move(config)),
        buffer_(std::make_unique<Buffer>(config_)) {
    for (int name = kObs; name <= kId; ++name) {
      for (const auto& field : arguments_[name].fields()) sample_bytes_ += field.bytes;
      first_array_[name + 1] = first_array_[name] + arguments_[name].fields().size();
    }
  }

  template <size_t (Buffer::*kCount)() const>
  size_t Count() {
    return exclusive_([&] { return (*buffer_.*kCount)(); });
  }

  bool Add(py::handle env_ids, py::handle obs, py::handle next_obs, py::handle action,
           py::handle extras, py::handle next_extras, py::handle reward, py::handle terminated,
           py::handle truncated, py::handle valid) {
    const auto envs = env_ids.is_none() ? std::vector<int64_t>() : CopyOfIntegers(env_ids);
    const size_t rows = env_ids.is_none() ? config_.num_envs : envs.size();
    const py::object rounded_reward = RoundedIfFloat64(reward);
    Arrays arrays(first_array_.back());
    for (const auto& [name, value] : {std::pair{kObs, obs},
                                      {kNextObs, next_obs},
                                      {kAction, action},
                                      {kExtras, extras},
                                      {kNextExtras, next_extras},
                                      {kReward, rounded_reward},
                                      {kTerminated, terminated},
                                      {kTruncated, truncated}}) {
      arguments_[name].Read(value, rows, arrays);
    }
    if (!valid.is_none()) arguments_[kValid].Read(valid, rows, arrays);

    const size_t scalars = first_array_[kReward];
    const Steps steps{.count = rows,
                      .env = envs.empty() ? nullptr : envs.data(),
                      .columns = ColumnsOf<const std::byte>(arrays),
                      .reward = arrays.at<float>(scalars),
                      .terminated = arrays.at<uint8_t>(scalars + 1),
                      .truncated = arrays.at<uint8_t>(scalars + 2),
                      .valid = valid.is_none() ? nullptr : arrays.at<uint8_t>(scalars + 3)};
    return exclusive_([&] { return buffer_->Add(steps); });
  }

  void EndEpisodes(py::handle env_ids) {
    const auto envs = CopyOfIntegers(env_ids);
    exclusive_([&] { buffer_->EndEpisodes(envs); });
  }

  // Returns the batch, and with hindsight also the steps of its relabelled windows.
  py::tuple Sample(uint32_t batch_size, std::optional<uint32_t> batches, float beta,
                   py::object out) {
    const std::array<py::ssize_t, 2> axes = {batches.value_or(1), batch_size};
    const Shape leading = Shape(axes).last(batches ? 2 : 1);
    Arrays arrays(first_array_.back());
    if (out.is_none()) {
      out = AllocateBatch(batch_type_, leading, arrays);
    } else {
      for (int name = kObs; name <= kId; ++name) arguments_[name].Borrow(out, leading, arrays);
    }
    const Samples samples = SamplesOf(arrays, batches.value_or(1), batch_size);
    const auto relabelled = exclusive_([&] { return buffer_->Sample(samples, beta); });
    if (!config_.hindsight) return py::make_tuple(out, py::none());

    const auto index = py::dtype::of<int64_t>();
    const auto& goal = arguments_[kObs].fields()[config_.hindsight->desired_key].dtype;
    return py::make_tuple(
        out, py::make_tuple(ToArray(relabelled.row, index), ToArray(relabelled.step, index),
                            ToArray(relabelled.achieved, goal), ToArray(relabelled.desired, goal),
                            ToArray(relabelled.pursued, goal)));
  }

  // `out` is a batch to refill, or else the type of a new one.
  py::object SampleSequences(uint32_t count, uint32_t length, float beta, py::object out) {
    if (count == 0 || length == 0) Refuse("batch_size and length must be positive");
    const std::array<py::ssize_t, 2> axes = {count, length};
    Arrays arrays(first_array_.back());
    if (PyType_Check(out.ptr())) {
      out = AllocateBatch(out, axes, arrays, kTerminated, kTruncated, kMask);
    } else {
      for (int name = kObs; name <= kMask; ++name) arguments_[name].Borrow(out, axes, arrays);
    }
    const size_t flags = first_array_[kTerminated];
    const Sequences sequences{.steps = SamplesOf(arrays, count, length),
                              .terminated = arrays.at<uint8_t>(flags),
                              .truncated = arrays.at<uint8_t>(flags + 1),
                              .mask = arrays.at<uint8_t>(flags + 2)};
    exclusive_([&] { buffer_->SampleSequences(sequences, beta); });
    return out;
  }

  void Reseed(uint64_t seed) {
    exclusive_([&] { buffer_->Reseed(seed); });
  }

  void UpdatePriorities(py::handle ids, py::handle priorities) {
    const auto id_copy = CopyOfIntegers(ids);
    const auto priority_copy = CopyOfReals(priorities);
    exclusive_([&] { buffer_->UpdatePriorities(id_copy, priority_copy); });
  }

  void Save(const py::function& write) {
    exclusive_.Lending(write, [&](const Writer& lend) { buffer_->Save(lend); });
  }

  void Load(const py::function& read_into) {
    exclusive_.Lending(read_into, [&](const Reader& lend) {
      auto loaded = std::make_unique<Buffer>(config_);
      loaded->Load(lend);
      buffer_ = std::move(loaded);
    });
  }

  void SaveSampler(const py::function& write) {
    exclusive_.Lending(write, [&](const Writer& lend) { buffer_->SaveSampler(lend); });
  }

  void LoadSampler(const py::function& read_into) {
    exclusive_.Lending(read_into, [&](const Reader& lend) { buffer_->LoadSampler(lend); });
  }

  // This and the next two give structs as tuples of their members.
  py::list MirrorTables() {
    py::list tables;
    for (const auto& table : exclusive_([&] { return Mirror::TablesOf(buffer_->ring()); })) {
      tables.append(py::make_tuple(table.item_bytes, table.depth, table.used));
    }
    return tables;
  }

  py::list MirrorPlaces() {
    py::list places;
    for (const auto& place : exclusive_([&] { return Mirror::PlacesOf(buffer_->ring()); })) {
      places.append(py::make_tuple(place.table, place.from_window_end, place.frame_ids_offset,
                                   place.depth, place.offset, place.bytes));
    }
    return places;
  }

  // Returns the sections, the `first` of the following packet, and the transitions ever added.
  py::tuple PackChanges(size_t first, py::array_t<uint8_t, py::array::c_style> room) {
    const auto bytes = std::as_writable_bytes(std::span(room.mutable_data(), room.size()));
    const auto [packet, added] = exclusive_([&] {
      const TransitionRing& ring = buffer_->ring();
      return std::pair(buffer_->mirror().Pack(ring, first, bytes), ring.added());
    });
    py::list sections;
    for (const auto [table, count, indices_offset, items_offset] : packet.sections) {
      sections.append(py::make_tuple(table, count, indices_offset, items_offset));
    }
    return py::make_tuple(sections, packet.next, added);
  }

  void ForgetChanges() {
    exclusive_([&] { buffer_->mirror().Forget(); });
  }

 private:
  template <typename Byte>
  Columns<Byte> ColumnsOf(const Arrays& arrays) const {
    return {arrays.from(first_array_[kObs]), arrays.from(first_array_[kNextObs]),
            arrays.from(first_array_[kAction]), arrays.from(first_array_[kNextExtras])};
  }

  Samples SamplesOf(const Arrays& arrays, size_t batches, size_t batch_size) const {
    return {.batches = batches,
            .batch_size = batch_size,
            .columns = ColumnsOf<std::byte>(arrays),
            .reward = arrays.at<float>(first_array_[kReward]),
            .discount = arrays.at<float>(first_array_[kDiscount]),
            .weight = arrays.at<float>(first_array_[kWeight]),
            .id = arrays.at<int64_t>(first_array_[kId])};
  }

  // `more` names the attributes that the type has beyond those of a Batch.
  py::object AllocateBatch(const py::object& type, Shape leading, Arrays& arrays,
                           auto... more) const {
    double bytes = static_cast<double>(sample_bytes_);
    for (const py::ssize_t length : leading) bytes *= static_cast<double>(length);
    if (bytes > static_cast<double>(config_.memory_limit)) {
      throw OutOfMemory(Sentence("a batch of this size needs ", bytes / 1e9, " GB; there are ",
                                 config_.memory_limit / 1e9, " GB"));
    }
    std::array<py::object, kMask + 1> value;
    for (int name = kObs; name <= std::max({kId, more...}); ++name)
      value[name] = arguments_[name].Allocate(leading, arrays);
    return CallPython(type, value[kObs], value[kAction], value[kReward], value[kNextObs],
                      value[kDiscount], value[kWeight], value[kId], value[kExtras],
                      value[kNextExtras], value[more]...);
  }

  const std::vector<Argument> arguments_;
  const py::object batch_type_;
  const BufferConfig config_;
  std::array<size_t, kId + 2> first_array_{};  // Where each argument starts among a call's Arrays.
  size_t sample_bytes_ = 0;
  std::unique_ptr<Buffer> buffer_;
  Exclusive exclusive_;
};

GoalStrategy ParseStrategy(const std::string& name) {
  if (name == "future") return GoalStrategy::kFuture;
  if (name == "final") return GoalStrategy::kFinal;
  if (name == "episode") return GoalStrategy::kEpisode;
  Refuse("unknown strategy ", name);
}

std::unique_ptr<BoundBuffer> MakeBuffer(
    const py::dict& descriptions, const std::vector<uint32_t>& depths, py::object batch_type,
    uint32_t capacity, uint32_t num_envs, uint32_t n_step, double gamma, bool drops_reset_rows,
    uint64_t seed, size_t memory_limit, std::optional<std::pair<float, float>> priorities,
    std::optional<std::tuple<size_t, size_t, std::string, double>> hindsight, bool mirrored,
    uint32_t start_every) {
  auto arguments = ParseArguments(descriptions);
  BufferConfig config{CheckedLayout(arguments, depths),
                      capacity,
                      num_envs,
                      n_step,
                      gamma,
                      drops_reset_rows,
                      seed,
                      memory_limit,
                      {},
                      {}};
  config.mirrored = mirrored;
  config.start_every = start_every;
  if (priorities) config.priorities = {priorities->first, priorities->second};
  if (hindsight) {
    const auto& [achieved_key, desired_key, strategy, probability] = *hindsight;
    config.hindsight = {achieved_key, desired_key, ParseStrategy(strategy), probability};
  }
  return std::make_unique<BoundBuffer>(std::move(arguments), std::move(batch_type),
                                       std::move(config));
}

}  // namespace

void BindBuffer(py::module_& module) {
  using namespace py::literals;
  py::class_<BoundBuffer>(module, "Buffer")
      .def(py::init(&MakeBuffer), "arguments"_a, "depths"_a, "batch_type"_a, "capacity"_a,
           "num_envs"_a, "n_step"_a, "gamma"_a, "drops_reset_rows"_a, "seed"_a, "memory_limit"_a,
           "priorities"_a = py::none(), "hindsight"_a = py::none(), "mirrored"_a = false,
           "start_every"_a = 1)
      .def("size", &BoundBuffer::Count<&Buffer::size>)
      .def("num_drawable", &BoundBuffer::Count<&Buffer::num_drawable>)
      .def("touched_bytes", &BoundBuffer::Count<&Buffer::touched_bytes>)
      .def("add", &BoundBuffer::Add)
      .def("end_episodes", &BoundBuffer::EndEpisodes)
      .def("sample", &BoundBuffer::Sample)
      .def("sample_sequences", &BoundBuffer::SampleSequences)
      .def("reseed", &BoundBuffer::Reseed)
      .def("update_priorities", &BoundBuffer::UpdatePriorities)
      .def("save", &BoundBuffer::Save)
      .def("load", &BoundBuffer::Load)
      .def("save_sampler", &BoundBuffer::SaveSampler)
      .def("load_sampler", &BoundBuffer::LoadSampler)
      .def("mirror_tables", &BoundBuffer::MirrorTables)
      .def("mirror_places", &BoundBuffer::MirrorPlaces)
      .def("pack_changes", &BoundBuffer::PackChanges, "first"_a, "room"_a.noconvert())
      .def("forget_changes", &BoundBuffer::ForgetChanges);
}

}  // namespace fastrl::replay
