// Chooses among the kernel variants that the build compiled, by what the processor can run.
#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "core/api.h"
#include "core/runtime.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#if defined(MICROSCALE_HAS_neon) && defined(__linux__)
#include <asm/hwcap.h>
#endif

#ifdef MICROSCALE_EMULATE_AVX512
#define HAS_AVX512(feature) true
#else
#define HAS_AVX512(feature) __builtin_cpu_supports(feature)
#endif

namespace microscale {

// clang-format off
namespace scalar { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx512bw { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_vbmi { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace amx { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace {

struct Variant {
  std::string name;
  Kernels table;
};

// Replaces the kernels of `table` with those that `added` has.
void extend(Kernels& table, const Kernels& added) {
  for (int format = 0; format < kFormatCount; ++format) {
    GemmKernels& own = table.gemms[format];
    const GemmKernels& better = added.gemms[format];
    if (better.floats) own.floats = better.floats;
    if (better.bf16) own.bf16 = better.bf16;
    if (!better.integers) continue;
    own.integers = better.integers, own.digits = better.digits, own.set_starts = better.set_starts;
  }
  if (added.dense_tile_gemm) table.dense_tile_gemm = added.dense_tile_gemm;
  if (added.split_bf16) table.split_bf16 = added.split_bf16, table.bf16_policy = added.bf16_policy;
}

#ifdef __x86_64__
// These two ask the processor directly, since not every compiler that we support knows their names.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

// Linux lets a process use the tile registers only after it has asked for them.
[[maybe_unused]] bool can_use_amx() {
#if defined(MICROSCALE_EMULATE_AVX512)
  return true;
#elif defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1) && (d >> 24 & 1) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

std::vector<Variant> find_variants() {
  std::vector<Variant> variants;
  // A variant with a base is usable only if that is, and follows it in this list.
  const auto add = [&](const char* name, const Kernels& table, const char* base = nullptr) {
    if (!base) return variants.push_back({name, table});
    if (variants.empty() || variants.back().name != base) return;
    variants.push_back({name, variants.back().table});
    extend(variants.back().table, table);
  };
#ifdef MICROSCALE_HAS_scalar
  add("scalar", scalar::kKernels);
#endif
#ifdef MICROSCALE_HAS_avx2
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) add("avx2", avx2::kKernels);
#endif
#ifdef MICROSCALE_HAS_avx_vnni
  if (has_avx_vnni()) add("avx_vnni", avx_vnni::kKernels, "avx2");
#endif
#ifdef MICROSCALE_HAS_avx512bw
  if (HAS_AVX512("avx512bw") && HAS_AVX512("avx512dq") && HAS_AVX512("avx512vl"))
    add("avx512bw", avx512bw::kKernels);
#endif
#ifdef MICROSCALE_HAS_avx512
  if (HAS_AVX512("avx512vnni")) add("avx512", avx512::kKernels, "avx512bw");
#endif
#ifdef MICROSCALE_HAS_avx512_vbmi
  if (HAS_AVX512("avx512vbmi") && HAS_AVX512("gfni"))
    add("avx512_vbmi", avx512_vbmi::kKernels, "avx512");
#endif
#ifdef MICROSCALE_HAS_avx512_bf16
  if (HAS_AVX512("avx512bf16")) add("avx512_bf16", avx512_bf16::kKernels, "avx512_vbmi");
#endif
#ifdef MICROSCALE_HAS_amx
  if (can_use_amx()) add("amx", amx::kKernels, "avx512_bf16");
#endif
#if defined(MICROSCALE_HAS_avx512_bf16)
  // Intel's bfloat16 dot product is slower than its FMA, so without AMX that variant is not last.
  if (__builtin_cpu_is("intel") && variants.size() > 1 && variants.back().name == "avx512_bf16")
    std::iter_swap(variants.rbegin(), variants.rbegin() + 1);
#endif
#if defined(MICROSCALE_HAS_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add("neon", neon::kKernels);
#elif defined(MICROSCALE_HAS_neon) && defined(__APPLE__)
  add("neon", neon::kKernels);  // Every Arm Mac has the dot product extension.
#endif
  return variants;
}

// The list is never freed, since a thread may still be in a kernel when the process exits.
const std::vector<Variant>& usable_variants() {
  static const auto* const variants = new std::vector<Variant>(find_variants());
  return *variants;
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
    if (name == isa) return selected.store(&table);
  }
  throw std::invalid_argument("this build cannot run the variant '" + name + "' here");
}

const Kernels& kernels() {
  if (!selected) selected = &usable_variants().back().table;
  return *selected;
}

}  // namespace microscale
