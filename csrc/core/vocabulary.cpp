// A decoder's two ends: from token ids to hidden states, and from those to logits.
#include <algorithm>

#include "core/block.h"
#include "core/panels.h"

namespace microscale {

void embed(const TensorArgument& argument, Buffer id_buffer, Buffer out) {
  const Tensor table(argument, Layout::kPanels);
  const std::vector<int64_t> ids = copy_indices(id_buffer, id_buffer.size, "ids");
  check_buffer(out, Dtype::kFloat32, checked_size({id_buffer.size, table.columns}), "out");
  for (const int64_t id : ids) require(id >= 0 && id < table.total_rows(), "an id is out of range");

  std::vector<uint8_t> codes(size_t(table.code_bytes)), scales(size_t(table.scale_bytes));
  std::vector<float> padded(size_t(table.depth));
  parallel_for(1, id_buffer.size, [&](int64_t row, int) {
    const int64_t id = ids[size_t(row)];
    unpack_row(table, id, codes.data(), scales.data());
    const Blocks blocks{table.format, table.depth / table.format->block, 1, 0,
                        table.global_scale(id)};
    kernels().decode(blocks, codes.data(), scales.data(), padded.data(), Dtype::kFloat32);
    std::copy_n(padded.data(), table.columns, static_cast<float*>(out.data) + row * table.columns);
  });
}

void head_block(const StreamArgument& stream, const NormArgument& norm, const MatrixArgument& head,
                Buffer logits, int64_t threads) {
  const Block block(stream, norm, threads);
  check_buffer(logits, Dtype::kFloat32, checked_size({block.rows, rows_of(head)}), "logits");
  const MatrixArgument* const only[] = {&head};
  block.project(block.normed(), only, static_cast<float*>(logits.data));
}

}  // namespace microscale
