// Where saved state goes to and comes from. Storage is handed over in place, never copied.
#pragma once

#include <bit>
#include <cstddef>
#include <functional>

#include "replay/errors.h"

namespace fastrl::replay {

static_assert(std::endian::native == std::endian::little, "buffer files are little-endian");

using Writer = std::function<void(const void* data, size_t bytes)>;
// Fills the whole range, or throws.
using Reader = std::function<void(void* data, size_t bytes)>;

// A checksum finds accidents, but anyone can compute one. So whatever is later used as an index
// or a probability is checked as it loads.
inline void RequireIntact(bool intact, const char* what) {
  if (!intact) Refuse("it holds an impossible ", what);
}

}  // namespace fastrl::replay
