#include "core/tensor.h"

#include <cmath>

namespace microscale {

int64_t checked_size(std::initializer_list<int64_t> dimensions) {
  // The limit exceeds any real memory, but is low enough that byte counts cannot overflow int64.
  constexpr int64_t kLimit = int64_t{1} << 48;
  int64_t size = 1;
  for (const int64_t dimension : dimensions) {
    require(dimension >= 0 && dimension <= kLimit &&
                !__builtin_mul_overflow(size, dimension, &size) && size <= kLimit,
            "a dimension is negative or too large");
  }
  return size;
}

void check_buffer(const Buffer& buffer, Dtype dtype, int64_t size, const char* name) {
  const auto fail = [&](const std::string& fault) { throw std::invalid_argument(name + fault); };
  if (buffer.dtype != dtype) fail(" has the wrong dtype");
  if (buffer.size != size) {
    fail(" has " + std::to_string(buffer.size) + " elements, but needs " + std::to_string(size));
  }
  if (reinterpret_cast<uintptr_t>(buffer.data) % uintptr_t(size_of(dtype))) fail(" is misaligned");
}

void check_floats(const Buffer& buffer, int64_t size, const char* name) {
  const bool narrow = buffer.dtype == Dtype::kBfloat16 || buffer.dtype == Dtype::kFloat16;
  check_buffer(buffer, narrow ? buffer.dtype : Dtype::kFloat32, size, name);
}

std::vector<int64_t> copy_indices(const Buffer& buffer, int64_t size, const char* name) {
  check_buffer(buffer, Dtype::kInt64, size, name);
  const auto* values = static_cast<const int64_t*>(buffer.data);
  return {values, values + size};
}

const Format* find_format(const std::string& name) {
  for (const Format& format : kFormats) {
    if (name == format.name) return &format;
  }
  throw std::invalid_argument("the native backend has no format '" + name + "'");
}

Gate find_gate(const GateFormula& formula) {
  constexpr std::pair<const char*, Activation> kActivations[] = {
      {"silu", Activation::kSilu},
      {"gelu", Activation::kGelu},
      {"gelu_tanh", Activation::kGeluTanh},
      {"relu2", Activation::kRelu2},
  };
  for (const auto& [name, activation] : kActivations) {
    if (formula.activation != name) continue;
    const double least_limit =
        std::min({formula.gate_limit, formula.activation_limit, formula.up_limit});
    return {.activation = activation,
            .is_gated = formula.is_gated,
            .is_plain = least_limit == HUGE_VAL && formula.up_offset == 0,
            .alpha = float(formula.alpha),
            .gate_limit = float(formula.gate_limit),
            .activation_limit = float(formula.activation_limit),
            .up_limit = float(formula.up_limit),
            .up_offset = float(formula.up_offset)};
  }
  throw std::invalid_argument("unknown gate activation '" + formula.activation + "'");
}

Tensor::Tensor(const TensorArgument& argument, Layout layout)
    : format(find_format(argument.format)),
      matrices(argument.matrices),
      rows(argument.rows),
      columns(argument.columns),
      range(Range(std::clamp<int64_t>(argument.range, 0, int64_t(Range::kModerate)))) {
  checked_size({matrices, rows, columns});

  depth = round_up(columns, format->block);
  panels = ceil_div(rows, kPanelRows);
  code_bytes = depth / 8 * format->element.bits;
  const int64_t blocks = depth / format->block;
  scale_bytes = blocks * size_of(format->scale);
  shared_rows = layout == Layout::kPublic ? format->block_rows : 1;

  const int64_t stored_rows = layout == Layout::kPanels ? panels * kPanelRows : rows;
  check_buffer(argument.codes, Dtype::kUint8, checked_size({matrices, stored_rows, code_bytes}),
               "codes");
  check_buffer(argument.scales, format->scale == Scale::kFloat32 ? Dtype::kFloat32 : Dtype::kUint8,
               checked_size({matrices, ceil_div(stored_rows, shared_rows), blocks}), "scales");
  codes = static_cast<uint8_t*>(argument.codes.data);
  scales = static_cast<uint8_t*>(argument.scales.data);

  if (format->scale == Scale::kE4M3 && argument.global_scale.dtype != Dtype::kNone) {
    global_per_row = argument.global_scale.size != matrices;
    check_buffer(argument.global_scale, Dtype::kFloat32, global_per_row ? total_rows() : matrices,
                 "global_scale");
    global_scales = static_cast<float*>(argument.global_scale.data);
  }
}

}  // namespace microscale
