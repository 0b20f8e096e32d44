// One variant's table of kernels. The build compiles this file once for each instruction set.
#include "kernels/float_gemm.h"
#include "kernels/integer_gemm.h"
#include "kernels/paged_attention.h"
#include "kernels/quantize.h"
#include "kernels/recurrent.h"
#include "kernels/rowwise.h"

namespace microscale::MICROSCALE_ISA {

template <int kFormat>
constexpr GemmKernels gemm_kernels() {
  using Weights = Panel<kFormat>;
  GemmKernels kernels{float_gemm<kFormat>, nullptr, nullptr, nullptr};
  if constexpr (can_integer_gemm(kFormats[kFormat])) {
    kernels.integers = integer_gemm<kFormat>;
    kernels.set_starts = set_starts<Weights::kOffset, Weights::kSpan>;
  }
  if constexpr (can_digit_gemm(kFormats[kFormat])) kernels.digits = digit_gemm<kFormat>;
  return kernels;
}

template <int... kFormat>
constexpr Kernels make_table(std::integer_sequence<int, kFormat...>) {
  return {
      .finite_amax = finite_amax,
      .encode = encode,
      .decode = decode,
      .to_floats = to_floats,
      .from_floats = from_floats,
      .gemm_epilogue = gemm_epilogue,
      .apply_gate = apply_gate,
      .split_digits = split_digits,
      .round_floats = round_floats,
      .add = add,
      .scale = scale,
      .clamp = clamp,
      .sigmoid_gate = sigmoid_gate,
      .softmax = softmax,
      .rms_norm = rms_norm,
      .apply_rope = apply_rope,
      .dense_gemm = dense_gemm,
      .attend_partition = attend_partition,
      .decode_page = decode_page,
      .convolve = convolve,
      .delta_rule = delta_rule,
      .gemms = {gemm_kernels<kFormat>()...},
  };
}

// The table is constinit, because loading the library must not run this instruction set's code.
extern constinit const Kernels kKernels =
    make_table(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace microscale::MICROSCALE_ISA
