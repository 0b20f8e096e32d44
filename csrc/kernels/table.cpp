// One variant's table of kernels. The build compiles this file once for each instruction set.
#include "kernels/float_gemm.h"
#include "kernels/integer_gemm.h"
#include "kernels/paged_attention.h"
#include "kernels/quantize.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

#ifdef MICROSCALE_HAS_BF16
#include "kernels/bf16_gemm.h"
#endif
#ifdef MICROSCALE_HAS_TILES
#include "kernels/dense_tiles.h"
#endif
#ifndef MICROSCALE_SCOPE
#define MICROSCALE_SCOPE kEverything
#endif

namespace microscale::MICROSCALE_ISA {

// A variant compiles only the kernels that its instructions improve, which keeps the build short.
// core/select_isa.cpp takes the rest from the variant that it extends.
enum Scope { kEverything, kIntegerGemms, kE2M3Gemms, kBf16Gemms };
constexpr Scope kScope = MICROSCALE_SCOPE;

template <int kFormat>
constexpr GemmKernels gemm_kernels() {
  using Weights = Panel<kFormat>;
  constexpr Format kSpec = kFormats[kFormat];
  constexpr bool kIsInScope =
      kScope == kEverything || (kScope == kE2M3Gemms && kSpec.element == kE2M3);
  GemmKernels kernels{};
  if constexpr (kIsInScope) kernels.floats = float_gemm<kFormat>;
  if constexpr ((kIsInScope || kScope == kIntegerGemms) && can_integer_gemm(kSpec)) {
    kernels.integers = integer_gemm<kFormat>;
    kernels.digits = digit_gemm<kFormat>;
    kernels.set_starts = set_starts<Weights::kOffset, Weights::kSpan>;
  }
#ifdef MICROSCALE_HAS_BF16
  if constexpr (can_bf16_gemm(kSpec)) kernels.bf16 = bf16_gemm<kFormat>;
#endif
  return kernels;
}

constexpr Kernels other_kernels() {
  return {
      .finite_amax = finite_amax,
      .encode = encode,
      .decode = decode,
      .to_floats = to_floats,
      .from_floats = from_floats,
      .gemm_epilogue = gemm_epilogue,
      .apply_gate = apply_gate,
      .split_digits = split_digits,
      .split_bf16 = nullptr,
      .bf16_policy = {},
      .round_floats = round_floats,
      .add = add,
      .scale = scale,
      .clamp = clamp,
      .sigmoid_gate = sigmoid_gate,
      .softmax = softmax,
      .rms_norm = rms_norm,
      .apply_rope = apply_rope,
      .dense_gemm = dense_gemm,
      .dense_tile_gemm = nullptr,
      .attend_partition = attend_partition,
      .decode_page = decode_page,
      .convolve = convolve,
      .delta_rule = delta_rule,
      .gemms = {},
  };
}

template <int... kFormat>
constexpr Kernels make_table(std::integer_sequence<int, kFormat...>) {
  Kernels table{};
  if constexpr (kScope == kEverything) table = other_kernels();
  ((table.gemms[kFormat] = gemm_kernels<kFormat>()), ...);
#ifdef MICROSCALE_HAS_BF16
  table.split_bf16 = split_bf16;
  table.bf16_policy = kBf16Policy;
#endif
#ifdef MICROSCALE_HAS_TILES
  table.dense_tile_gemm = dense_tile_gemm;
#endif
  return table;
}

// The table is constinit, because loading the library must not run this instruction set's code.
extern constinit const Kernels kKernels =
    make_table(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace microscale::MICROSCALE_ISA
