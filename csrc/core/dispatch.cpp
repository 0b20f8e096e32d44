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

struct Variant {
  const char* name;
  const Kernels* kernels;
};

std::vector<Variant> usable_variants() {
  std::vector<Variant> variants;
  [[maybe_unused]] const auto add = [&](const char* name, const Kernels& table, bool usable) {
    if (usable) variants.push_back({name, &table});
  };
#ifdef MICROSCALE_HAS_scalar
  add("scalar", scalar::kKernels, true);
#endif
#ifdef MICROSCALE_HAS_avx2
  // Every processor with these two also has F16C.
  add("avx2", avx2::kKernels, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"));
#endif
#if defined(MICROSCALE_EMULATE_AVX512)
  add("avx512", avx512::kKernels, true);
#elif defined(MICROSCALE_HAS_avx512)
  add("avx512", avx512::kKernels,
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"));
#endif
#if defined(MICROSCALE_HAS_neon) && defined(__linux__)
  add("neon", neon::kKernels, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(MICROSCALE_HAS_neon) && defined(__APPLE__)
  add("neon", neon::kKernels, true);  // every Arm Mac has the dot product extension
#endif
  return variants;
}

std::atomic<const Kernels*> selected = nullptr;

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Variant& variant : usable_variants()) names.push_back(variant.name);
  return names;
}

void select_isa(const std::string& name) {
  for (const Variant& variant : usable_variants()) {
    if (name == variant.name) {
      selected = variant.kernels;
      return;
    }
  }
  throw std::invalid_argument("this build cannot run the variant '" + name + "' here");
}

const Kernels& kernels() {
  if (!selected) selected = usable_variants().back().kernels;
  return *selected;
}

}  // namespace microscale
