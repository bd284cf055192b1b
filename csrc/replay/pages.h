#pragma once

#include <cstddef>
#include <memory>

namespace fastrl::replay {

// Zeroed memory that starts on a cache line. A large block takes up RAM only as it is written,
// and asks for huge pages: random reads would otherwise miss the TLB every time.
class Pages {
 public:
  explicit Pages(size_t bytes);  // Throws OutOfMemory.

  std::byte* data() const { return start_; }

 private:
  struct Release {
    size_t mapped_bytes;  // Zero for a block from the heap.
    void operator()(void* block) const;
  };

  std::unique_ptr<void, Release> block_;
  std::byte* start_;
};

}  // namespace fastrl::replay
