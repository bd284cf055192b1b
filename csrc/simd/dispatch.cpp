#include "simd/dispatch.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>

namespace fastrl {

#define FASTRL_DECLARE_VARIANT(name) \
  namespace name {                   \
  extern const Variant kVariant;     \
  }
FASTRL_DECLARE_VARIANT(baseline)
FASTRL_DECLARE_VARIANT(avx2)
FASTRL_DECLARE_VARIANT(avx512)
FASTRL_DECLARE_VARIANT(avx512bf16)
FASTRL_DECLARE_VARIANT(neon)

namespace {

// Each test must cover the flags that core.cmake gives that variant.
std::vector<const Variant*> DetectVariants() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector variants{&baseline::kVariant};
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    variants.push_back(&avx2::kVariant);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
      variants.push_back(&avx512::kVariant);
      if (__builtin_cpu_supports("avx512bf16")) variants.push_back(&avx512bf16::kVariant);
    }
  }
  return variants;
#elif defined(__aarch64__)
  return {&neon::kVariant};
#else
  return {&baseline::kVariant};
#endif
}

std::atomic<const Variant*> active{SupportedVariants().back()};

void Activate(const char* setting, const std::string& name) {
  std::string choices;
  for (const Variant* variant : SupportedVariants()) {
    if (name == variant->name) return active.store(variant);
    choices += (choices.empty() ? "" : ", ") + std::string(variant->name);
  }
  throw std::invalid_argument(std::string(setting) + "='" + name +
                              "' is not a SIMD variant that this CPU can run; choose from " +
                              choices);
}

}  // namespace

const std::vector<const Variant*>& SupportedVariants() {
  static const std::vector<const Variant*> variants = DetectVariants();
  return variants;
}

const Variant& ActiveVariant() { return *active.load(); }

void UseVariant(const std::string& name) { Activate("name", name); }

void UseVariantFromEnvironment() {
  const char* name = std::getenv("FASTRL_SIMD");
  if (name && *name) Activate("FASTRL_SIMD", name);
}

}  // namespace fastrl
