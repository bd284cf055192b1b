#pragma once

#include <span>

namespace fastrl::replay {

// Raises each of `values` >= 0 to `exponent` >= 0, within about 1e-6 of std::pow and several times
// faster. A base or an exponent of 0 or 1 gives the exact result.
void RaiseToPower(std::span<float> values, float exponent);

}  // namespace fastrl::replay
