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

void plain_head_block(const StreamArgument& stream, const NormArgument& norm, Buffer head,
                      Buffer logits, int64_t threads) {
  const Block block(stream, norm, threads);
  require(block.width > 0 && block.activation_format.empty(), "a plain head takes exact inputs");
  const int64_t width = block.width, words = head.size / width;
  check_floats(head, words * width, "head");
  check_buffer(logits, Dtype::kFloat32, checked_size({block.rows, words}), "logits");
  const Buffer normed = std::get<2>(block.normed());
  thread_local Scratch scratch;
  float* const x = scratch.take<float>(normed.size);
  block.table.to_floats(normed.data, normed.dtype, normed.size, x);

  constexpr int64_t kTaskRows = 32;  // which stay in L2 while every token goes by
  parallel_for(block.threads, ceil_div(words, kTaskRows), [&](int64_t task, int) {
    const int64_t first = task * kTaskRows;
    block.table.dot_rows({x, block.rows, element_at(head, first * width), head.dtype,
                          std::min(kTaskRows, words - first), width,
                          static_cast<float*>(logits.data) + first, words});
  });
}

}  // namespace microscale
