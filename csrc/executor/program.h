// A planned step: loops of kernel calls over memory that never moves.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <span>
#include <string>
#include <vector>

#include "executor/call.h"

namespace fastrl {

struct OperandSpec {
  // An index into the program's memory. One past the last is the working memory of each thread.
  size_t memory;
  size_t offset;  // In elements, as all steps are.
  Type type;
  std::array<size_t, 3> steps;
  std::vector<size_t> turn_steps;  // One for each of the loop's counts.
};

struct CallSpec {
  std::string name;
  std::array<size_t, 3> sizes;
  std::vector<size_t> settings;
  std::vector<OperandSpec> operands;
};

// Nested loops of these counts, outermost first, whose every turn makes all the calls in order.
// The turns are cut into `parts` ranges, which may run side by side.
struct LoopSpec {
  std::vector<size_t> counts;
  size_t parts;
  std::vector<CallSpec> calls;
};

// Branches of loops that may run side by side: the loop at which each begins, and then their end.
// Such a loop has one part.
using Fork = std::vector<size_t>;

// Owns no memory but its threads' working memory.
class Program {
 public:
  // Throws std::invalid_argument unless every call has a kernel and stays within its memory.
  // So whatever the memory holds, running cannot fault. Kernels are of the variant active now.
  Program(std::span<const std::span<char>> memory, size_t scratch_bytes,
          std::span<const LoopSpec> loops, std::span<const Fork> forks);

  size_t loops() const { return loops_.size(); }

  // Runs loops [first, end), with no allocation once the threads exist. Throws std::out_of_range
  // at a bad index, and std::runtime_error if another thread is already inside.
  void Run(size_t first, size_t end);

 private:
  struct BoundCall {
    Kernel kernel;
    size_t first_operand;  // Among those of its loop.
    Call call;
  };

  struct Loop {
    size_t first_call, calls, first_operand, operands;
    size_t turns, parts;
    size_t thread;  // Whose state and working memory its first part has.
    Fork fork;      // The one that begins here, if any.
    std::vector<size_t> counts;
    // [counts, operands], in bytes: how an operand moves when a count goes up and those within
    // it start again.
    std::vector<ptrdiff_t> jumps;
    std::vector<size_t> turn_steps;  // [counts, operands], in bytes.
    std::vector<bool> is_scratch;    // [operands]
  };

  // One thread's state within a loop.
  struct alignas(128) Part {
    std::vector<char*> data;
    std::vector<size_t> position;
    std::exception_ptr error;
  };

  void Add(const LoopSpec& spec, size_t thread, std::span<const std::span<char>> memory);
  void SideBySide(size_t parts, auto work);
  void RunLoop(const Loop& loop);
  void RunPart(const Loop& loop, size_t part);

  size_t scratch_step_;
  std::vector<char> scratch_;
  std::vector<BoundCall> calls_;
  std::vector<char*> data_;  // Of every operand, in its loop's first turn.
  std::vector<Loop> loops_;
  std::vector<Part> parts_;
  std::atomic_flag is_running_;
};

}  // namespace fastrl
