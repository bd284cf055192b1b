// Chooses among the builds of the vector kernels. Everything here is thread-safe.
#pragma once

#include <string>
#include <vector>

#include "simd/variant.h"

namespace fastrl {

// The variants that this CPU can run, slowest first.
const std::vector<const Variant*>& SupportedVariants();

// The fastest variant, until another is asked for.
const Variant& ActiveVariant();

// Both throw std::invalid_argument for a name that this CPU cannot run; neither falls back.
void UseVariant(const std::string& name);
void UseVariantFromEnvironment();  // Reads FASTRL_SIMD, if it is set.

}  // namespace fastrl
