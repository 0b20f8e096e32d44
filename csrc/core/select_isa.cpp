// Chooses among the kernel variants that the build compiled, by what the processor can run.
#include <atomic>
#include <stdexcept>

#include "core/api.h"
#include "core/runtime.h"

#if defined(MICROSCALE_HAS_neon) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace microscale {

// clang-format off
namespace scalar { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace {

using Variant = std::pair<const char*, const Kernels*>;

std::vector<Variant> usable_variants() {
  std::vector<Variant> variants;
#ifdef MICROSCALE_HAS_scalar
  variants.emplace_back("scalar", &scalar::kKernels);
#endif
#ifdef MICROSCALE_HAS_avx2
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    variants.emplace_back("avx2", &avx2::kKernels);
#endif
#if defined(MICROSCALE_EMULATE_AVX512)
  variants.emplace_back("avx512", &avx512::kKernels);
#elif defined(MICROSCALE_HAS_avx512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
    variants.emplace_back("avx512", &avx512::kKernels);
#endif
#if defined(MICROSCALE_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) variants.emplace_back("neon", &neon::kKernels);
#elif defined(MICROSCALE_HAS_neon) && defined(__APPLE__)
  variants.emplace_back("neon", &neon::kKernels);  // Every Arm Mac has the dot product extension.
#endif
  return variants;
}

std::atomic<const Kernels*> selected = nullptr;

}  // namespace

std::vector<std::string> supported_formats() {
  std::vector<std::string> names;
  for (const Format& format : kFormats) names.push_back(format.name);
  return names;
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const auto& [isa, table] : usable_variants()) names.push_back(isa);
  return names;
}

void select_isa(const std::string& name) {
  for (const auto& [isa, table] : usable_variants()) {
    if (name == isa) return selected.store(table);
  }
  throw std::invalid_argument("this build cannot run the variant '" + name + "' here");
}

const Kernels& kernels() {
  if (!selected) selected = usable_variants().back().second;
  return *selected;
}

}  // namespace microscale
