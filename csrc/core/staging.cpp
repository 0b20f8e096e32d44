#include "core/staging.h"

#include <algorithm>

#include "core/bits.h"
#include "core/codec.h"

namespace microscale {
namespace {

constexpr int kChunkBlocks = kChunk / kIntegerBlock;

// Whether a format's blocks are 8-bit integers under a power of two, as the integer kernel takes.
bool fits_integer_chunks(const Format* format) {
  return format && format->scale == Scale::kE8M0 && integer_offset(format->element) != 0;
}

}  // namespace

Activations::Activations(const TensorArgument& argument) : floats_(std::get<2>(argument)) {
  const auto [matrices, matrix_rows, width] = std::get<1>(argument);
  rows = checked_size({matrices, matrix_rows});
  columns = width;
  if (std::get<0>(argument).empty()) {
    check_floats(floats_, checked_size({rows, columns}), "x");
  } else {
    quantized_.emplace(argument, Layout::kPublic);
  }
}

Row Activations::row(int64_t index) const {
  if (!quantized_) return {element_at(floats_, index * columns), floats_.dtype};
  return {quantized_->row_codes(index), Dtype::kUint8, quantized_->row_scales(index),
          quantized_->global_scale(index)};
}

const Format* find_activation_format(const std::string& name) {
  if (name.empty()) return nullptr;
  const Format* format = find_format(name);
  require(format->block_rows == 1, "activation_format must scale each row by itself");
  return format;
}

Stager::Stager(const Kernels& table, const ProductKernels* weights, int64_t columns,
               const Format* source, const Format* rounding)
    : table_(table),
      weights_(weights),
      columns_(columns),
      chunks_(ceil_div(columns, kChunk)),
      source_(source),
      rounding_(rounding == source ? nullptr : rounding),
      format_(rounding ? rounding : source),
      integers_(weights && weights->integers && fits_integer_chunks(format_)) {}

int64_t Stager::band_bytes(int64_t rows) const {
  size_t per_chunk = integers_ ? sizeof(IntegerChunk) : sizeof(FloatChunk);
  if (splits(rows)) per_chunk += kDigits * sizeof(IntegerChunk) + kChunkBlocks * sizeof(int64_t);
  return round_up(rows * chunks_ * int64_t(per_chunk), 64);
}

Staged Stager::arrange(int64_t rows, uint8_t* memory) const {
  Staged band;
  if (integers_) {
    band.integers = reinterpret_cast<IntegerChunk*>(memory);
    return band;
  }
  band.floats = reinterpret_cast<FloatChunk*>(memory);
  if (splits(rows)) {
    band.integers = reinterpret_cast<IntegerChunk*>(band.floats + chunks_);
    band.leftovers = reinterpret_cast<int64_t*>(band.integers + kDigits * chunks_);
  }
  return band;
}

// Fills whole chunks. A caller's codes may hold anything past the last column, so that is cleared.
// `bare` leaves out the scale that is the same for 32 values or more, so that they keep few bits.
void Stager::load(const Row& row, const Format* format, bool bare, float* values) const {
  if (format) {
    const Blocks blocks{format, ceil_div(columns_, format->block), 1, 0,
                        bare ? 1.0f : row.global_scale};
    const bool unscaled = bare && format->scale != Scale::kE4M3;
    table_.decode(blocks, static_cast<const uint8_t*>(row.data), unscaled ? nullptr : row.scales,
                  values, Dtype::kFloat32);
  } else if (row.data != values) {
    table_.to_floats(row.data, row.dtype, columns_, values);
  }
  std::fill(values + columns_, values + chunks_ * kChunk, 0.0f);
}

Row Stager::round(Row row, const Workspace& workspace) const {
  if (source_ || columns_ % rounding_->block != 0) {
    load(row, source_, false, workspace.values);
    row = {workspace.values, Dtype::kFloat32};
  }
  Blocks blocks{rounding_, ceil_div(columns_, rounding_->block), 1, 0, 1.0f};
  if (rounding_->scale == Scale::kE4M3) {
    const float amax = table_.finite_amax(row.data, row.dtype, blocks.count, rounding_->block);
    blocks.global_scale = global_scale_for(amax, rounding_->default_rule);
  }
  table_.encode(blocks, rounding_->default_rule, row.data, row.dtype, workspace.codes,
                workspace.scales);
  return {workspace.codes, Dtype::kUint8, workspace.scales, blocks.global_scale};
}

void Stager::stage_integers(const Row& row, float* values, IntegerChunk* to, int stride) const {
  const Element& element = format_->element;
  const float step = power_of_two(element.min_exponent - element.mantissa_bits);
  if (!element.is_integer) load(row, format_, true, values);

  for (int64_t k = 0; k < columns_; k += kChunk, to += stride) {
    const int count = int(std::min<int64_t>(kChunk, columns_ - k));
    if (element.is_integer) {
      std::memcpy(to->value, static_cast<const uint8_t*>(row.data) + k, size_t(count));
    } else {
      const float inverse = 1 / step;
      for (int i = 0; i < count; ++i) to->value[i] = int8_t(values[k + i] * inverse);
    }
    std::fill(to->value + count, to->value + kChunk, 0);
    for (int block = 0; block < kChunkBlocks; ++block) {
      const bool present = block * kIntegerBlock < count;
      to->scale[block] = present ? e8m0_value(row.scales[k / kIntegerBlock + block]) * step : 0.0f;
    }
    weights_->set_starts(*to);
  }
}

// Gives up if many blocks are left over, as those of float32 are: they are better off as floats.
void Stager::split(const Row& row, float* bare_values, Staged& band) const {
  const int64_t blocks = ceil_div(columns_, kIntegerBlock);
  const float* values = format_ ? bare_values : reinterpret_cast<float*>(band.floats);
  if (format_) load(row, format_, true, bare_values);
  const auto factor = [&](int64_t k) {
    if (!format_ || k >= columns_) return 1.0f;
    if (format_->scale == Scale::kE4M3) return row.global_scale;
    return scale_at(format_->scale, row.scales, k / format_->block);
  };

  for (int64_t block = 0; block < chunks_ * kChunkBlocks; ++block) {
    const int64_t k = block * kIntegerBlock;
    IntegerChunk* chunks = band.integers + block / kChunkBlocks * kDigits;
    if (table_.split_digits(values + k, factor(k), chunks, int(block % kChunkBlocks))) continue;
    band.leftovers[band.leftover_count++] = k;
    if (band.leftover_count > blocks / 4) return;
  }
  for (int64_t i = 0; i < chunks_ * kDigits; ++i) weights_->set_starts(band.integers[i]);
  band.has_digits = true;
}

void Stager::stage(Row row, int index, int rows, Staged& band, const Workspace& workspace) const {
  if (columns_ == 0) return;
  if (rounding_) row = round(row, workspace);
  float* values = workspace.values;
  if (integers_) return stage_integers(row, values, band.integers + index, rows);

  if (rows == 1) {  // a lone row's chunks are one array
    load(row, format_, false, reinterpret_cast<float*>(band.floats));
    if (splits(rows)) split(row, values, band);
    return;
  }
  load(row, format_, false, values);
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    std::memcpy(band.floats + chunk * rows + index, values + chunk * kChunk, sizeof(FloatChunk));
  }
}

}  // namespace microscale
