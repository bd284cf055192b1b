// The one file that is compiled once per instruction set; see core.cmake.
//
// The linker keeps a single copy of each inline function or template, and might keep the AVX-512
// one for every caller. So all code included here has internal linkage and calls nothing in std::.
#include "simd/variant.h"

#include "dense/filter_kernels.h"
#include "dense/kernels.h"
#include "dense/product_kernels.h"
#include "returns/kernels.h"
#include "stats/kernels.h"

namespace fastrl::FASTRL_VARIANT {

extern constinit const Variant kVariant{FASTRL_VARIANT_NAME,   Gae,         Vtrace,
                                        NStepReturns,          Forward,     Multiply,
                                        ComputeFilterGradient, MergeMoments};

}  // namespace fastrl::FASTRL_VARIANT
