#include "executor/program.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "executor/moves.h"
#include "executor/team.h"
#include "simd/dispatch.h"

namespace fastrl {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kLargest = size_t{1} << 48;  // Of any count, so that sums of them cannot wrap.

void Require(bool holds, const std::string& name, const char* problem) {
  if (!holds) throw std::invalid_argument(name + ": " + problem);
}

size_t Times(size_t a, size_t b) {
  size_t product;
  if (__builtin_mul_overflow(a, b, &product) || product > kLargest) {
    throw std::invalid_argument("a size or a step is too large");
  }
  return product;
}

// How many elements the operand's memory has from where its last turn begins.
size_t RoomOf(const OperandSpec& operand, const CallSpec& call, const LoopSpec& loop,
              std::span<char> memory) {
  const size_t item = SizeOf(operand.type);
  Require(reinterpret_cast<uintptr_t>(memory.data()) % item == 0, call.name, "unaligned memory");
  Require(operand.turn_steps.size() == loop.counts.size(), call.name, "not a step for each count");
  size_t last_turn = Times(operand.offset, 1), last = 0;
  for (size_t n = 0; n < loop.counts.size(); ++n) {
    last_turn = Times(last_turn + Times(loop.counts[n] - 1, Times(operand.turn_steps[n], 1)), 1);
  }
  for (size_t n = 0; n < 3; ++n) last += Times(call.sizes[n] - 1, Times(operand.steps[n], 1));
  Require(last_turn + last < memory.size() / item, call.name, "an operand leaves its memory");
  return memory.size() / item - last_turn;
}

Request RequestFor(const CallSpec& call, const LoopSpec& loop,
                   std::span<const std::span<char>> memory) {
  Require(call.operands.size() >= 2 && call.operands.size() <= kMostOperands &&
              call.settings.size() <= kMostSettings,
          call.name, "too few or too many operands or settings");
  Require(Times(Times(call.sizes[0], call.sizes[1]), call.sizes[2]) > 0, call.name, "a size is 0");
  Request request{};
  request.name = call.name.c_str();
  request.operands = call.operands.size();
  std::ranges::copy(call.sizes, request.call.sizes);
  std::ranges::copy(call.settings, request.call.settings);
  for (size_t n = 0; n < request.operands; ++n) {
    const OperandSpec& operand = call.operands[n];
    Require(operand.memory < memory.size(), call.name, "no such memory");
    request.types[n] = operand.type;
    request.room[n] = RoomOf(operand, call, loop, memory[operand.memory]);
    std::ranges::copy(operand.steps, request.call.steps[n]);
  }
  return request;
}

}  // namespace

Program::Program(std::span<const std::span<char>> memory, size_t scratch_bytes,
                 std::span<const LoopSpec> loops, std::span<const Fork> forks)
    : scratch_step_((Times(scratch_bytes, 1) / kLine + 2) * kLine) {
  size_t threads = 1;
  for (const LoopSpec& loop : loops) {
    Require(loop.parts >= 1 && loop.parts <= kMostThreads, "parts", "expected 1 to 1024");
    threads = std::max(threads, loop.parts);
  }
  std::vector<size_t> thread_of(loops.size());
  size_t forked = 0;
  for (const Fork& fork : forks) {
    Require(fork.size() > 2 && fork.size() <= kMostThreads + 1 && std::ranges::is_sorted(fork) &&
                forked <= fork.front() && fork.front() < fork.back() && fork.back() <= loops.size(),
            "forks", "expected 2 to 1024 branches each, in the order of the loops");
    forked = fork.back(), threads = std::max(threads, fork.size() - 1);
    for (size_t branch = 0; branch + 1 < fork.size(); ++branch) {
      for (size_t n = fork[branch]; n < fork[branch + 1]; ++n) {
        Require(loops[n].parts == 1, "parts", "expected 1 within a fork");
        thread_of[n] = branch;
      }
    }
  }
  parts_.resize(threads);
  scratch_.resize(Times(threads, scratch_step_));
  std::vector<std::span<char>> all(memory.begin(), memory.end());
  all.emplace_back(scratch_.data() + -reinterpret_cast<uintptr_t>(scratch_.data()) % kLine,
                   scratch_bytes);
  for (size_t n = 0; n < loops.size(); ++n) Add(loops[n], thread_of[n], all);
  for (const Fork& fork : forks) loops_[fork.front()].fork = fork;
}

void Program::Add(const LoopSpec& spec, size_t thread, std::span<const std::span<char>> memory) {
  Loop loop{};
  loop.first_call = calls_.size(), loop.calls = spec.calls.size();
  loop.first_operand = data_.size();
  loop.turns = 1, loop.counts = spec.counts;
  loop.parts = spec.parts, loop.thread = thread;
  for (const size_t count : spec.counts) loop.turns = Times(loop.turns, count);
  Require(loop.turns > 0, "counts", "one is 0");
  std::vector<const OperandSpec*> operands;
  for (const CallSpec& call : spec.calls) {
    const Request request = RequestFor(call, spec, memory);
    Kernel kernel = ActiveVariant().find_kernel(request);
    if (!kernel) kernel = FindMoveKernel(request);
    Require(kernel, call.name, "no kernel takes these operands and settings");
    calls_.push_back({kernel, operands.size(), request.call});
    for (const OperandSpec& operand : call.operands) {
      operands.push_back(&operand);
      loop.is_scratch.push_back(operand.memory + 1 == memory.size());
      data_.push_back(memory[operand.memory].data() + operand.offset * SizeOf(operand.type) +
                      (loop.is_scratch.back() ? thread * scratch_step_ : 0));
    }
  }
  const size_t width = loop.operands = operands.size(), depth = spec.counts.size();
  loop.jumps.resize(depth * width), loop.turn_steps.resize(depth * width);
  for (size_t n = 0; n < width; ++n) {
    size_t within = 0;
    for (size_t axis = depth; axis-- > 0;) {
      const size_t step = operands[n]->turn_steps[axis] * SizeOf(operands[n]->type);
      loop.turn_steps[axis * width + n] = step;
      loop.jumps[axis * width + n] = ptrdiff_t(step - within);
      within += (spec.counts[axis] - 1) * step;
    }
  }
  for (Part& part : std::span(parts_).subspan(thread, loop.parts)) {
    // The spare line keeps two threads' pointers apart.
    part.data.resize(std::max(part.data.size(), width + kLine / sizeof(char*)));
    part.position.resize(std::max(part.position.size(), depth + kLine / sizeof(size_t)));
  }
  loops_.push_back(std::move(loop));
}

// Rethrows the error of the first part that has one.
void Program::SideBySide(size_t parts, auto work) {
  auto guarded = [&](size_t part) {
    try {
      work(part);
    } catch (...) {
      parts_[part].error = std::current_exception();
    }
  };
  RunInParts(
      parts, [](void* context, size_t part) { (*static_cast<decltype(guarded)*>(context))(part); },
      &guarded);
  std::exception_ptr first_error;
  for (size_t part = parts; part-- > 0;) {
    if (parts_[part].error) first_error = std::exchange(parts_[part].error, nullptr);
  }
  if (first_error) std::rethrow_exception(first_error);
}

void Program::Run(size_t first, size_t end) {
  if (is_running_.test_and_set(std::memory_order_acquire)) {
    throw std::runtime_error("a compiled step was called from two threads at once");
  }
  struct Leave {
    std::atomic_flag& flag;
    ~Leave() { flag.clear(std::memory_order_release); }
  } leave{is_running_};
  const FlushDenormals flush;
  for (size_t n = first; n < end;) {
    const Fork& fork = loops_[n].fork;
    if (fork.empty() || fork.back() > end) {
      RunLoop(loops_[n++]);
      continue;
    }
    SideBySide(fork.size() - 1, [&](size_t branch) {
      for (size_t own = fork[branch]; own < fork[branch + 1]; ++own) RunLoop(loops_[own]);
    });
    n = fork.back();
  }
}

void Program::RunLoop(const Loop& loop) {
  if (loop.turns == 1) {
    char* const* const data = data_.data() + loop.first_operand;
    for (const BoundCall& each : std::span(calls_).subspan(loop.first_call, loop.calls)) {
      each.kernel(each.call, data + each.first_operand, 0);
    }
    return;
  }
  if (loop.parts == 1) return RunPart(loop, 0);
  SideBySide(loop.parts, [&](size_t part) { RunPart(loop, part); });
}

void Program::RunPart(const Loop& loop, size_t part) {
  const size_t first = loop.turns * part / loop.parts, end = loop.turns * (part + 1) / loop.parts;
  if (first == end) return;
  const size_t width = loop.operands, depth = loop.counts.size();
  char** const data = parts_[loop.thread + part].data.data();
  size_t* const position = parts_[loop.thread + part].position.data();
  for (size_t n = 0; n < width; ++n) {
    data[n] = data_[loop.first_operand + n] + (loop.is_scratch[n] ? part * scratch_step_ : 0);
  }
  for (size_t axis = depth, rest = first; axis-- > 0; rest /= loop.counts[axis]) {
    position[axis] = rest % loop.counts[axis];
    for (size_t n = 0; n < width; ++n)
      data[n] += position[axis] * loop.turn_steps[axis * width + n];
  }
  for (size_t turn = first;;) {
    for (const BoundCall& each : std::span(calls_).subspan(loop.first_call, loop.calls)) {
      each.kernel(each.call, data + each.first_operand, turn);
    }
    if (++turn == end) return;
    size_t axis = depth - 1;
    while (++position[axis] == loop.counts[axis]) position[axis--] = 0;
    const ptrdiff_t* const jumps = loop.jumps.data() + axis * width;
    for (size_t n = 0; n < width; ++n) data[n] += jumps[n];
  }
}

}  // namespace fastrl
