// Moves weights between the public layout and the kernels' panels (see core/kernels.h).
//
// Packing also finds out whether the weights are "ordinary", meaning free of the extreme values
// below. The fast GEMM kernels do not check for these, so other weights take a slow fallback:
//   - a NaN or an infinity, as an element or a scale;
//   - the 8-bit integer -128, which cannot be negated;
//   - a scale above 2^90, whose product with a block's integer dot product could overflow;
//   - a float32 scale so small that multiplying it by the smallest element is inexact;
//   - a global scale outside 2^-90 to 2^78.
// Ordinary weights are also "moderate" if they keep to the bfloat16 GEMM's bounds in kernels.h.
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
    } else if (kBits == 6 && !in_pairs_) {
      for (int i = 0; i < 4; ++i)
        word[i] = (word[i] & 0x0F * kEachByte) | (word[i] & 0x30 * kEachByte) << 2;
      // Each bit of the fourth quad depends on just one spare bit.
      const uint32_t wrong = fourth_quad(word) ^ word[3];
      word[0] |= (wrong & 0x03 * kEachByte) << 4;
      word[1] |= (wrong & 0x0C * kEachByte) << 2;
      word[2] |= (wrong & 0xC0 * kEachByte) >> 2;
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
      } else if (kBits == 6 && in_pairs_) {
        quads.word[i] = (word & 0x1F * kEachByte) | (word >> 2 & 0x20 * kEachByte);
        quads.word[3] |= (word >> 5 & 3 * kEachByte) << 2 * i;
      } else {
        quads.word[i] = word;
      }
    }
    if (kBits == 6 && !in_pairs_) {
      quads.word[3] = fourth_quad(quads.word);
      for (uint32_t& word : quads.word)
        word = (word & 0x0F * kEachByte) | (word >> 2 & 0x30 * kEachByte);
    }
    return quads;
  }

 private:
  // The masks keep the shifts within 16-bit words.
  static uint32_t fourth_quad(const uint32_t* lines) {
    return (lines[0] >> 4 & 0x0FFF0FFF) ^ (lines[1] >> 2 & 0x3FFF3FFF) ^
           (lines[2] << 2 & 0xFFFCFFFC);
  }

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

// Takes an ordinary row. A block of zeros may have any scale, and quantizing gives it the least.
bool is_moderate_row(const Tensor& tensor, int64_t row) {
  const Format& format = *tensor.format;
  const Element& element = format.element;
  if (!can_bf16_gemm(format)) return false;
  const float least = kBf16WeightUnit / power_of_two(element.min_exponent - element.mantissa_bits);
  const float limit = kBf16WeightLimit / power_of_two(element.emax + 1);
  if (format.scale == Scale::kE4M3) {  // These scales are multiples of 2^-9, and under 2^9.
    const float global_scale = std::abs(tensor.global_scale(row));
    return global_scale >= least * 0x1p9f && global_scale <= limit * 0x1p-9f;
  }

  const auto lowest = uint8_t(as_bits(least) >> 23), highest = uint8_t(as_bits(limit) >> 23);
  const auto is_outside = [&](uint8_t byte) { return uint8_t(byte - lowest) > highest - lowest; };
  const uint8_t* const scales = tensor.row_scales(row);
  const int64_t blocks = tensor.depth / format.block;
  uint8_t any = 0;
  for (int64_t i = 0; i < blocks; ++i) any |= is_outside(scales[i]);
  const int magnitude = element.is_integer ? 255 : (1 << (element.bits - 1)) - 1;
  for (int64_t i = 0; any && i < blocks; ++i) {
    if (!is_outside(scales[i])) continue;
    uint8_t codes[kIntegerBlock];
    unpack_codes(element.bits, tensor.row_codes(row) + i * kIntegerBlock / 8 * element.bits,
                 kIntegerBlock, codes);
    if (std::ranges::any_of(codes, [&](uint8_t code) { return code & magnitude; })) return false;
  }
  return true;
}

Range range_of_row(const Tensor& tensor, int64_t row) {
  if (!is_ordinary_row(tensor, row)) return Range::kExtreme;
  return is_moderate_row(tensor, row) ? Range::kModerate : Range::kOrdinary;
}

Range pack_panel(const Tensor& tensor, const Tensor& panels, int64_t panel) {
  const int64_t first_row =
      panel / panels.panels * tensor.rows + panel % panels.panels * kPanelRows;
  const int rows =
      int(std::min<int64_t>(kPanelRows, tensor.rows - panel % panels.panels * kPanelRows));
  uint8_t *codes = panels.panel_codes(panel), *scales = panels.panel_scales(panel);
  if (rows < kPanelRows) {
    std::fill_n(codes, kPanelRows * panels.code_bytes, 0);
    std::fill_n(scales, kPanelRows * panels.scale_bytes, 0);
  }

  Range range = Range::kModerate;
  for (int row = 0; row < rows; ++row) {
    range = std::min(range, range_of_row(tensor, first_row + row));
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
  return range;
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

int64_t pack_panels(const TensorArgument& source, const TensorArgument& target, int64_t threads) {
  const Tensor tensor(source, Layout::kPublic), panels(target, Layout::kPanels);
  require(tensor.format == panels.format && tensor.matrices == panels.matrices &&
              tensor.rows == panels.rows && tensor.columns == panels.columns,
          "the panels differ from the tensor in format or dimensions");
  if (tensor.depth == 0) return int64_t(Range::kOrdinary);

  const int64_t count = panels.matrices * panels.panels;
  advise_huge_pages(panels.codes, count * kPanelRows * panels.code_bytes);
  spread_over_nodes(panels.codes, count * kPanelRows * panels.code_bytes, usable_threads(threads));
  std::atomic<Range> range = Range::kModerate;
  parallel_for(usable_threads(threads), count, [&](int64_t panel, int) {
    const Range own = pack_panel(tensor, panels, panel);
    for (Range seen = range; own < seen && !range.compare_exchange_weak(seen, own);) {
    }
  });
  return int64_t(range.load());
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
