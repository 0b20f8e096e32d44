// linear, grouped_linear and masked_linear: three ways to say which rows meet which matrix.
#include "core/product.h"

namespace microscale {
namespace {

std::vector<Band> find_bands(int64_t rows, int64_t groups, const Buffer& ends,
                             const Buffer& counts) {
  std::vector<Band> bands;
  if (ends.dtype != Dtype::kNone) {
    int64_t group = 0, first = 0;
    for (const int64_t end : copy_indices(ends, groups, "offsets")) {
      require(end >= first && end <= rows, "offsets decrease or pass the last row");
      add_bands(bands, group++, first, end - first);
      first = end;
    }
  } else if (counts.dtype != Dtype::kNone) {
    int64_t group = 0;
    for (const int64_t count : copy_indices(counts, groups, "counts")) {
      require(count >= 0 && count <= rows / groups, "a count is negative or past the capacity");
      add_bands(bands, group, group * (rows / groups), count);
      ++group;
    }
  } else {
    require(groups == 1, "a stack of weights needs offsets or counts");
    add_bands(bands, 0, 0, rows);
  }
  return bands;
}

}  // namespace

void multiply(const TensorArgument& x_argument, const std::string& activation_format,
              const TensorArgument& weights_argument, bool ordinary, Buffer ends, Buffer counts,
              Buffer bias, Buffer out, int64_t threads) {
  const Activations x(x_argument);
  const Tensor weights(weights_argument, Layout::kPanels);
  require(x.columns == weights.columns, "x and the weights differ in their columns");
  check_floats(out, checked_size({x.rows, weights.rows}), "out");
  const Product product(weights, ordinary, bias, x.format(),
                        find_activation_format(activation_format), usable_threads(threads));
  if (out.size == 0) return;

  advise_huge_pages(out.data, out.size * size_of(out.dtype));
  for_each_wave(find_bands(x.rows, weights.matrices, ends, counts), product.staged_bytes_per_row(),
                [&](std::span<const Band> wave) {
                  product.run(wave, [&](int64_t row, float*) { return x.row(row); }, out);
                });
}

}  // namespace microscale
