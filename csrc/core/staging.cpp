#include "core/staging.h"

#include <algorithm>

#include "core/bits.h"

namespace microscale {
namespace {

constexpr int kChunkBlocks = kChunk / kIntegerBlock;

// The integer kernel needs elements that fit int8, with power-of-two scales.
bool fits_integer_chunks(const Format* format) {
  return format && format->scale == Scale::kE8M0 && integer_offset(format->element) != 0;
}

// Returns how many bfloat16 terms hold any value in `format`, or if that is null in `dtype`.
int terms_for(const Format* format, Dtype dtype) {
  if (format) return format->scale == Scale::kE8M0 ? 1 : 3;
  return dtype == Dtype::kBfloat16 ? 1 : dtype == Dtype::kFloat16 ? 2 : 3;
}

}  // namespace

Activations::Activations(const TensorArgument& argument)
    : rows(checked_size({argument.matrices, argument.rows})),
      columns(argument.columns),
      floats_(argument.codes) {
  if (argument.format.empty()) {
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

Stager::Stager(const Kernels& table, const Tensor& weights, Source source,
               const Format* activation_format)
    : table_(table),
      gemms_(weights.range == Range::kExtreme ? nullptr : &table.gemms[weights.format - kFormats]),
      columns_(weights.columns),
      chunks_(ceil_div(columns_, kChunk)),
      source_(source.format),
      quantize_to_(activation_format == source_ ? nullptr : activation_format),
      format_(activation_format ? activation_format : source_),
      integers_(gemms_ && gemms_->integers && fits_integer_chunks(format_)),
      terms_(terms_for(format_, source.dtype)),
      tile_rows_(least_tile_rows(weights)) {}

int Stager::least_tile_rows(const Tensor& weights) const {
  const Bf16Policy& policy = table_.bf16_policy;
  if (weights.range != Range::kModerate || !gemms_->bf16 || terms_ > policy.terms) return 0;
  // With mxint8 a row's result must not depend on the batch. The bfloat16 GEMM can give the integer
  // GEMM's bits where both add up 32 products at a time, and never gives the float32 GEMM's.
  if (integers_) return weights.format->block == kIntegerBlock ? policy.integer_rows : 0;
  return format_ && format_->element == kInt8 ? 0 : policy.float_rows;
}

int64_t Stager::band_bytes(int64_t rows) const {
  size_t per_chunk = integers_ ? sizeof(IntegerChunk) : sizeof(FloatChunk);
  if (uses_digits(rows))
    per_chunk += kDigits * sizeof(IntegerChunk) + kChunkBlocks * sizeof(int64_t);
  const int64_t tiles = uses_tiles(rows) ? ceil_div(rows, kTileRows) * row_tiles() : 0;
  return std::max(round_up(rows * chunks_ * int64_t(per_chunk), 64),
                  tiles * int64_t(sizeof(Bf16Tile)));
}

Staged Stager::arrange(int64_t rows, uint8_t* memory, bool may_use_tiles) const {
  Staged band;
  if (may_use_tiles && uses_tiles(rows)) {
    band.tiles = reinterpret_cast<Bf16Tile*>(memory);
    return band;
  }
  if (integers_) {
    band.integers = reinterpret_cast<IntegerChunk*>(memory);
    return band;
  }
  band.floats = reinterpret_cast<FloatChunk*>(memory);
  if (uses_digits(rows)) {
    band.integers = reinterpret_cast<IntegerChunk*>(band.floats + chunks_);
    band.leftovers = reinterpret_cast<int64_t*>(band.integers + kDigits * chunks_);
  }
  return band;
}

// Decodes a row to float32 and zeroes its padding, whose codes may hold anything. `bare` leaves out
// the block scale (in NVFP4, the global scale), which would add significant bits to the values.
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

Row Stager::quantize_row(Row row, const Workspace& workspace) const {
  if (source_ || columns_ % quantize_to_->block != 0) {
    load(row, source_, false, workspace.values);
    row = {workspace.values, Dtype::kFloat32};
  }
  Blocks blocks{quantize_to_, ceil_div(columns_, quantize_to_->block), 1, 0, 1.0f};
  if (quantize_to_->scale == Scale::kE4M3) {
    const float amax = table_.finite_amax(row.data, row.dtype, blocks.count, quantize_to_->block);
    blocks.global_scale = global_scale_for(amax, quantize_to_->default_rule);
  }
  table_.encode(blocks, quantize_to_->default_rule, row.data, row.dtype, workspace.codes,
                workspace.scales);
  return {workspace.codes, Dtype::kUint8, workspace.scales, blocks.global_scale};
}

void Stager::stage_integers(const Row& row, float* values, IntegerChunk* to, int stride) const {
  const Element& element = format_->element;
  const float step = power_of_two(element.min_exponent - element.mantissa_bits);
  const bool is_int8 = element == kInt8;
  if (!is_int8) load(row, format_, true, values);

  for (int64_t k = 0; k < columns_; k += kChunk, to += stride) {
    const int count = int(std::min<int64_t>(kChunk, columns_ - k));
    if (is_int8) {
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
    gemms_->set_starts(*to);
  }
}

// Splits a row into base-256 digits for the digit GEMM. Gives up, leaving `has_digits` false, if
// over a quarter of the blocks do not split exactly (usual for float32): floats are then faster.
void Stager::stage_digits(const Row& row, float* bare_values, Staged& band) const {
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
  for (int64_t i = 0; i < chunks_ * kDigits; ++i) gemms_->set_starts(band.integers[i]);
  band.has_digits = true;
}

void Stager::stage(Row row, int index, int rows, Staged& band, const Workspace& workspace) const {
  if (columns_ == 0) return;
  if (quantize_to_) row = quantize_row(row, workspace);
  float* values = workspace.values;
  if (band.tiles) {
    load(row, format_, false, values);
    Bf16Tile* const tiles = band.tiles + index / kTileRows * row_tiles();
    if (!table_.split_bf16(values, row_tiles() / terms_, terms_, tiles, index % kTileRows))
      __atomic_store_n(&band.is_refused, true, __ATOMIC_RELAXED);
    return;
  }
  if (integers_) return stage_integers(row, values, band.integers + index, rows);

  if (rows == 1) {  // The chunks of a single row are contiguous.
    load(row, format_, false, reinterpret_cast<float*>(band.floats));
    if (uses_digits(rows)) stage_digits(row, values, band);
    return;
  }
  load(row, format_, false, values);
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    std::memcpy(band.floats + chunk * rows + index, values + chunk * kChunk, sizeof(FloatChunk));
  }
}

}  // namespace microscale
