#include "replay/pages.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "replay/bytes.h"
#include "replay/errors.h"

namespace fastrl::replay {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr std::align_val_t kHeapAlignment{kCacheLine};

}  // namespace

Pages::Pages(size_t bytes) : block_(nullptr, Release{0}) {
  if (bytes < kHugePage) {
    block_.reset(::operator new(bytes, kHeapAlignment));
    start_ = static_cast<std::byte*>(std::memset(block_.get(), 0, bytes));
    return;
  }
  size_t mapped_bytes = bytes + kHugePage;
  void* block = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) {
    throw OutOfMemory(Sentence("the system refused ", bytes / 1e9, " GB for a replay buffer"));
  }
  block_ = {block, Release{mapped_bytes}};
  start_ = static_cast<std::byte*>(std::align(kHugePage, bytes, block, mapped_bytes));
#ifdef MADV_HUGEPAGE
  madvise(start_, bytes, MADV_HUGEPAGE);  // Only advice, so a refusal does no harm.
#endif
}

void Pages::Release::operator()(void* block) const {
  if (mapped_bytes) {
    munmap(block, mapped_bytes);
  } else {
    ::operator delete(block, kHeapAlignment);
  }
}

}  // namespace fastrl::replay
