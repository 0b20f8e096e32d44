// Moves weights between the public layout and the kernels' panels (see core/kernels.h).
//
// Packing also finds out whether the weights are "ordinary", meaning free of the extreme values
// below. The fast GEMM kernels do not check for these, so other weights take a slow fallback:
//   - a NaN or an infinity, as an element or a scale;
//   - the 8-bit integer -128, which cannot be negated;
//   - a scale above 2^90, whose product with a block's integer dot product could overflow;
//   - a float32 scale so small that multiplying it by the smallest element is inexact;
//   - a global scale outside 2^-90 to 2^78.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "core/bits.h"
#include "core/runtime.h"
#include "core/tensor.h"

namespace microscale {
namespace {

constexpr uint32_t kEachByte = 0x01010101;

// The 16 codes of one row in one step, one code per byte. core/kernels.h defines steps and quads.
struct Quads {
  uint32_t word[4];
};

// Writes and reads one row's codes in the 64-byte lines of a step.
template <int kBits>
class StepLayout {
 public:
  StepLayout(const Element& element, int row)
      : row_(row), in_pairs_(integer_offset(element) == 0) {}

  void put(Quads quads, uint8_t* lines) const {
    uint32_t* word = quads.word;
    if constexpr (kBits == 4) {
      word[0] |= word[1] << 4;
      word[1] = word[2] | word[3] << 4;
    } else if constexpr (kBits == 6) {
      for (int i = 0; i < 3; ++i) {
        word[i] = (word[i] & 0x1F * kEachByte) | (word[i] & 0x20 * kEachByte) << 2 |
                  (word[3] >> 2 * i & 3 * kEachByte) << 5;
      }
    }
    for (int i = 0; i < kBits / 2; ++i) put_word(word[i], lines + i * kLineBytes);
  }

  Quads get(const uint8_t* lines) const {
    Quads quads{};
    for (int i = 0; i < kBits / 2; ++i) {
      const uint32_t word = get_word(lines + i * kLineBytes);
      if constexpr (kBits == 4) {
        quads.word[2 * i] = word & 15 * kEachByte;
        quads.word[2 * i + 1] = word >> 4 & 15 * kEachByte;
      } else if constexpr (kBits == 6) {
        quads.word[i] = (word & 0x1F * kEachByte) | (word >> 2 & 0x20 * kEachByte);
        quads.word[3] |= (word >> 5 & 3 * kEachByte) << 2 * i;
      } else {
        quads.word[i] = word;
      }
    }
    return quads;
  }

 private:
  void put_word(uint32_t word, uint8_t* line) const {
    if (!in_pairs_) return write(line + 4 * row_, word);
    write(line + 2 * row_, uint16_t(word));
    write(line + 2 * row_ + kLineBytes / 2, uint16_t(word >> 16));
  }

  uint32_t get_word(const uint8_t* line) const {
    if (!in_pairs_) return read<uint32_t>(line + 4 * row_);
    return read<uint16_t>(line + 2 * row_) |
           uint32_t(read<uint16_t>(line + 2 * row_ + kLineBytes / 2)) << 16;
  }

  const int row_;
  const bool in_pairs_;
};

template <class Body>
void with_bits(const Format& format, Body body) {
  if (format.element.bits == 4) return body(std::integral_constant<int, 4>{});
  if (format.element.bits == 6) return body(std::integral_constant<int, 6>{});
  body(std::integral_constant<int, 8>{});
}

// Rows are copied in runs of this many columns, so that the panel's part of a run stays in L1.
constexpr int kRun = 512;

void copy_scales(const Tensor& tensor, const uint8_t* from, int from_stride, uint8_t* to,
                 int to_stride) {
  const int64_t blocks = tensor.depth / tensor.format->block;
  if (tensor.format->scale == Scale::kFloat32) {
    for (int64_t i = 0; i < blocks; ++i)
      write(to + 4 * i * to_stride, read<uint32_t>(from + 4 * i * from_stride));
  } else {
    for (int64_t i = 0; i < blocks; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

bool is_ordinary_row(const Tensor& tensor, int64_t row) {
  const Format& format = *tensor.format;
  const uint8_t *codes = tensor.row_codes(row), *scales = tensor.row_scales(row);
  const int64_t code_bytes = tensor.code_bytes, blocks = tensor.depth / format.block;

  uint8_t extreme = 0;  // A bool would keep the loops from vectorizing.
  if (format.element == kInt8) {
    for (int64_t i = 0; i < code_bytes; ++i) extreme |= codes[i] == 0x80;
  } else if (format.element.bits == 8) {
    const auto largest = uint8_t(format.element.largest_code);
    for (int64_t i = 0; i < code_bytes; ++i) extreme |= uint8_t(codes[i] & 0x7F) > largest;
  }
  const float steps = format.element.is_integer ? float(1 << format.element.mantissa_bits) : 2,
              step = 1 / steps;
  for (int64_t i = 0; i < blocks; ++i) {
    const float scale = scale_at(format.scale, scales, i);
    extreme |= !(std::abs(scale) <= 0x1p90f && scale * step * steps == scale);
  }
  const float global_scale = std::abs(tensor.global_scale(row));
  return !extreme && global_scale >= 0x1p-90f && global_scale <= 0x1p78f;
}

bool pack_panel(const Tensor& tensor, const Tensor& panels, int64_t panel) {
  const int64_t first_row =
      panel / panels.panels * tensor.rows + panel % panels.panels * kPanelRows;
  const int rows =
      int(std::min<int64_t>(kPanelRows, tensor.rows - panel % panels.panels * kPanelRows));
  uint8_t *codes = panels.panel_codes(panel), *scales = panels.panel_scales(panel);
  if (rows < kPanelRows) {
    std::fill_n(codes, kPanelRows * panels.code_bytes, 0);
    std::fill_n(scales, kPanelRows * panels.scale_bytes, 0);
  }

  bool ordinary = true;
  for (int row = 0; row < rows; ++row) {
    ordinary &= is_ordinary_row(tensor, first_row + row);
    copy_scales(tensor, tensor.row_scales(first_row + row), 1,
                scales + row * size_of(tensor.format->scale), kPanelRows);
  }
  with_bits(*tensor.format, [&](auto bits) {
    for (int64_t k = 0; k < tensor.depth; k += kRun) {
      const int count = int(std::min<int64_t>(kRun, tensor.depth - k));
      for (int row = 0; row < rows; ++row) {
        const StepLayout<bits()> layout(tensor.format->element, row);
        uint8_t unpacked[kRun];
        unpack_codes(bits, tensor.row_codes(first_row + row) + k / 8 * bits, count, unpacked);
        for (int at = 0; at < count; at += kStep) {
          layout.put(read<Quads>(unpacked + at), codes + (k + at) / 8 * bits * kPanelRows);
        }
      }
    }
  });
  return ordinary;
}

}  // namespace

void unpack_row(const Tensor& panels, int64_t row, uint8_t* codes, uint8_t* scales) {
  const int64_t panel = row / panels.rows * panels.panels + row % panels.rows / kPanelRows;
  const int lane = int(row % panels.rows % kPanelRows);
  copy_scales(panels, panels.panel_scales(panel) + lane * size_of(panels.format->scale), kPanelRows,
              scales, 1);
  with_bits(*panels.format, [&](auto bits) {
    const StepLayout<bits()> layout(panels.format->element, lane);
    const uint8_t* lines = panels.panel_codes(panel);
    for (int64_t k = 0; k < panels.depth; k += kRun) {
      const int count = int(std::min<int64_t>(kRun, panels.depth - k));
      uint8_t unpacked[kRun];
      for (int at = 0; at < count; at += kStep) {
        write(unpacked + at, layout.get(lines + (k + at) / 8 * bits * kPanelRows));
      }
      pack_codes(bits, unpacked, count, codes + k / 8 * bits);
    }
  });
}

bool pack_panels(const TensorArgument& source, const TensorArgument& target, int64_t threads) {
  const Tensor tensor(source, Layout::kPublic), panels(target, Layout::kPanels);
  require(tensor.format == panels.format && tensor.matrices == panels.matrices &&
              tensor.rows == panels.rows && tensor.columns == panels.columns,
          "the panels differ from the tensor in format or dimensions");
  if (tensor.depth == 0) return true;

  const int64_t count = panels.matrices * panels.panels;
  advise_huge_pages(panels.codes, count * kPanelRows * panels.code_bytes);
  std::atomic<bool> ordinary = true;
  parallel_for(usable_threads(threads), count, [&](int64_t panel, int) {
    if (!pack_panel(tensor, panels, panel)) ordinary = false;
  });
  return ordinary;
}

void unpack_panels(const TensorArgument& source, Buffer row_buffer, const TensorArgument& target,
                   int64_t threads) {
  const Tensor panels(source, Layout::kPanels), out(target, Layout::kRowScales);
  require(out.format == panels.format && out.columns == panels.columns,
          "the output differs from the panels in format or columns");
  const bool every_row = row_buffer.dtype == Dtype::kNone;
  require(!every_row || out.total_rows() == panels.total_rows(), "the output needs every row");
  std::vector<int64_t> rows;
  if (!every_row) rows = copy_indices(row_buffer, out.total_rows(), "rows");
  for (const int64_t row : rows)
    require(row >= 0 && row < panels.total_rows(), "a row is out of range");
  if (out.depth == 0) return;

  advise_huge_pages(out.codes, out.total_rows() * out.code_bytes);
  parallel_for(
      usable_threads(threads), ceil_div(out.total_rows(), kPanelRows), [&](int64_t task, int) {
        const int64_t end = std::min((task + 1) * kPanelRows, out.total_rows());
        for (int64_t i = task * kPanelRows; i < end; ++i) {
          unpack_row(panels, every_row ? i : rows[size_t(i)], out.row_codes(i), out.row_scales(i));
        }
      });
}

}  // namespace microscale
