// One variant's table of kernels. The build compiles this file once for each instruction set.
#include "kernels/attention.h"
#include "kernels/decode.h"
#include "kernels/digit_product.h"
#include "kernels/encode.h"
#include "kernels/float_product.h"
#include "kernels/gate.h"

namespace microscale::MICROSCALE_ISA {

template <int kFormat>
constexpr ProductKernels product_kernels() {
  using Weights = Panel<kFormat>;
  ProductKernels kernels{multiply_floats<kFormat>, nullptr, nullptr, nullptr};
  if constexpr (Weights::kOffset != 0) {
    kernels.integers = multiply_integers<kFormat>;
    kernels.set_starts = set_starts<Weights::kOffset, Weights::kSpan>;
  }
  if constexpr (Weights::kOffset != 0 && kFormats[kFormat].element.bits < 8)
    kernels.digits = multiply_digits<kFormat>;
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
      .write_sums = write_sums,
      .apply_gate = apply_gate,
      .add_scaled = add_scaled,
      .split_digits = split_digits,
      .rms_norm = rms_norm,
      .rotate = rotate,
      .dot_rows = dot_rows,
      .attend = attend,
      .products = {product_kernels<kFormat>()...},
  };
}

// Constant-initialized: loading the library must not run this instruction set's code.
extern constinit const Kernels kKernels =
    make_table(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace microscale::MICROSCALE_ISA
