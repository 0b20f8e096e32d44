// The drivers of quantize and dequantize, which split a tensor into tasks for the threads.
#include <algorithm>

#include "core/runtime.h"
#include "core/tensor.h"

namespace microscale {
namespace {

// Elements per thread task: tens of microseconds of work, and a multiple of every block size.
constexpr int64_t kTaskElements = 1 << 16;

Rule find_rule(const std::string& name, const Format& format) {
  constexpr std::pair<const char*, Rule> kRules[] = {
      {"floor", Rule::kFloor}, {"ceil", Rule::kCeil},     {"even", Rule::kEven},
      {"rceil", Rule::kRceil}, {"search", Rule::kSearch}, {"amax", Rule::kAmax},
  };
  for (const auto& [known, rule] : kRules) {
    if (name == known) return rule;
  }
  throw std::invalid_argument("there is no scale rule '" + name + "' for " + format.name);
}

// Calls body(first row, first column, blocks) for each task. Rows that share a global scale, or
// have none, are treated as one long row, so that narrow tensors get full-sized tasks too.
template <class Body>
void for_each_task(const Tensor& tensor, int threads, Body body) {
  const Format* format = tensor.format;
  if (tensor.total_rows() == 0 || tensor.depth == 0) return;

  if (format->block_rows > 1) {
    const int64_t bands = ceil_div(tensor.rows, format->block_rows);
    parallel_for(threads, tensor.matrices * bands, [&](int64_t index, int) {
      const int64_t row = index % bands * format->block_rows;
      const int rows = int(std::min<int64_t>(format->block_rows, tensor.rows - row));
      body(index / bands * tensor.rows + row, 0,
           Blocks{format, tensor.depth / format->block, rows, tensor.depth, 1.0f});
    });
    return;
  }

  const int64_t joined_rows = !tensor.global_scales   ? tensor.total_rows()
                              : tensor.global_per_row ? 1
                                                      : tensor.rows;
  const int64_t length = joined_rows * tensor.depth, tasks = ceil_div(length, kTaskElements);
  parallel_for(threads, tensor.total_rows() / joined_rows * tasks, [&](int64_t index, int) {
    const int64_t row = index / tasks * joined_rows, column = index % tasks * kTaskElements;
    const int64_t count = std::min(kTaskElements, length - column) / format->block;
    body(row, column, Blocks{format, count, 1, 0, tensor.global_scale(row)});
  });
}

uint8_t* codes_at(const Tensor& tensor, int64_t row, int64_t column) {
  return tensor.row_codes(row) + column / 8 * tensor.format->element.bits;
}

uint8_t* scales_at(const Tensor& tensor, int64_t row, int64_t column) {
  return tensor.row_scales(row) + column / tensor.format->block * size_of(tensor.format->scale);
}

void set_global_scales(const Buffer& x, Rule rule, const Tensor& tensor, int threads) {
  require(!tensor.global_per_row, "global_scale needs one place for each matrix");
  const int64_t length = tensor.rows * tensor.depth, tasks = ceil_div(length, kTaskElements);
  const int block = tensor.format->block;
  const Kernels& table = kernels();

  std::vector<float> largest(size_t(tensor.matrices * tasks));
  parallel_for(threads, tensor.matrices * tasks, [&](int64_t index, int) {
    const int64_t first = index % tasks * kTaskElements;
    largest[size_t(index)] =
        table.finite_amax(element_at(x, index / tasks * length + first), x.dtype,
                          std::min(kTaskElements, length - first) / block, block);
  });
  // This runs on one thread, but inside parallel_for, which keeps subnormals.
  parallel_for(1, tensor.matrices, [&](int64_t matrix, int) {
    const auto first = largest.begin() + matrix * tasks;
    const float amax = tasks ? *std::max_element(first, first + tasks) : 0.0f;
    tensor.global_scales[matrix] = global_scale_for(amax, rule);
  });
}

}  // namespace

float global_scale_for(float amax, Rule rule) {
  // The `search` rule may multiply a block's scale by 6 / 4, and the result must still fit E4M3.
  const float largest_scale = rule == Rule::kSearch ? 256.0f : kE4M3.largest;
  return amax == 0 ? 1.0f : std::max(amax / (kE2M1.largest * largest_scale), 0x1p-149f);
}

void quantize(Buffer x, const std::string& rule_name, const TensorArgument& out,
              int64_t requested_threads) {
  const Tensor tensor(out, Layout::kPublic);
  const Rule rule = find_rule(rule_name, *tensor.format);
  check_floats(x, tensor.total_rows() * tensor.depth, "x");
  const int threads = usable_threads(requested_threads);
  const Kernels& table = kernels();

  if (tensor.global_scales) set_global_scales(x, rule, tensor, threads);
  advise_huge_pages(tensor.codes, tensor.total_rows() * tensor.code_bytes);
  for_each_task(tensor, threads, [&](int64_t row, int64_t column, const Blocks& blocks) {
    table.encode(blocks, rule, element_at(x, row * tensor.depth + column), x.dtype,
                 codes_at(tensor, row, column), scales_at(tensor, row, column));
  });
}

void dequantize(const TensorArgument& argument, Buffer out, int64_t threads) {
  const Tensor tensor(argument, Layout::kPublic);
  check_floats(out, tensor.total_rows() * tensor.depth, "out");
  const Kernels& table = kernels();

  advise_huge_pages(out.data, out.size * size_of(out.dtype));
  for_each_task(
      tensor, usable_threads(threads), [&](int64_t first, int64_t column, const Blocks& blocks) {
        for (int64_t row = first; row < first + blocks.rows; ++row) {
          table.decode(blocks, codes_at(tensor, row, column), scales_at(tensor, row, column),
                       element_at(out, row * tensor.depth + column), out.dtype);
        }
      });
}

}  // namespace microscale
