#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace fastrl::replay {

// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // At exit, Python before 3.14 unwinds a daemon thread that asks for the GIL, which would
      // abort the process from here. Wait for the exit instead, as later versions do.
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Lets one Python thread at a time work on a native object, while the others keep running.
class Exclusive {
 public:
  // Nobody waits for the mutex while holding the GIL, so `work` may take the GIL back.
  template <typename Work>
  auto operator()(Work&& work) {
    if (owner_.load(std::memory_order_relaxed) == std::this_thread::get_id()) {
      // Only a signal handler or a finalizer can get here. Waiting would never end.
      throw std::runtime_error("the buffer cannot be used from within its own save or load");
    }
    const WithoutGil released;
    const std::lock_guard lock(mutex_);
    const Ownership ownership(owner_);
    return work();
  }

 private:
  struct Ownership {
    explicit Ownership(std::atomic<std::thread::id>& owner) : owner(owner) {
      owner.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ~Ownership() { owner.store({}, std::memory_order_relaxed); }

    std::atomic<std::thread::id>& owner;
  };

  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace fastrl::replay
