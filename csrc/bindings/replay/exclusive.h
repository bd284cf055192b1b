#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "bindings/replay/gil.h"

namespace fastrl::replay {

// Lets one Python thread at a time work on a native object, while the others keep running.
class Exclusive {
 public:
  // Nobody waits for the mutex while holding the GIL, so `work` may take the GIL back.
  template <typename Work>
  auto operator()(Work&& work, int own_lenders = 0) {
    if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
      // Only a signal handler or a finalizer can get here. Waiting would never end.
      throw std::runtime_error("the buffer cannot be used from within its own save or load");
    }
    if (lenders_ > own_lenders && !Py_IsInitialized()) {
      // The lender will never have the GIL again, so it will never give up the mutex.
      throw std::runtime_error(
          "Python is exiting, and stopped a thread that was saving the buffer");
    }
    const WithoutGil released;
    const std::lock_guard lock(mutex_);
    const Ownership ownership(owner_);
    return work();
  }

  // Calls `work(lend)`, in which `lend(data, bytes)` hands `borrower` a memoryview of native
  // memory: a read-only one if `data` points to const.
  template <typename Work>
  void Lending(pybind11::handle borrower, Work&& work) {
    const auto lend = [borrower, thread = PyThreadState_Get()](auto* data, size_t bytes) {
      const WithGil gil(thread);
      CallPython(borrower, pybind11::memoryview::from_memory(data, bytes));
    };
    const Counted lender(lenders_);
    (*this)([&] { work(lend); }, /*own_lenders=*/1);
  }

 private:
  struct Counted {
    explicit Counted(int& count) : count(++count) {}
    ~Counted() { --count; }

    int& count;
  };

  struct Ownership {
    explicit Ownership(std::atomic<std::thread::id>& owner) : owner(owner) {
      owner.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ~Ownership() { owner.store({}, std::memory_order_relaxed); }

    std::atomic<std::thread::id>& owner;
  };

  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  int lenders_ = 0;  // Guarded by the GIL.
};

}  // namespace fastrl::replay
