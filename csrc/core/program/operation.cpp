#include "core/program/operation.h"

#include <cmath>

namespace microscale {

Pool Frame::pool(int64_t index, Dtype dtype, int64_t entry_size) const {
  require(index < std::ssize(pools) && !runs.empty(), "the step lacks a pool or its positions");
  const Buffer& buffer = pools[size_t(index)];
  // An empty state, as of a convolution with one tap, has room for any slot.
  const int64_t count = entry_size > 0 ? buffer.size / entry_size : INT64_MAX;
  check_buffer(buffer, dtype, count * entry_size, "a pool");
  return {static_cast<char*>(buffer.data), count, entry_size * size_of(dtype)};
}

const int64_t* Frame::entries(int64_t table_index, const Run& run, const Pool& pool,
                              int64_t first_column, int64_t end_column) const {
  require(table_index < std::ssize(tables), "the step lacks a page table");
  const auto& [all, columns] = tables[size_t(table_index)];
  require(end_column <= columns && run.sequence < all.size / columns,
          "a token lies outside its page table");
  const int64_t* const own = static_cast<const int64_t*>(all.data) + run.sequence * columns;
  for (int64_t column = first_column; column < end_column; ++column) {
    require(own[column] >= 0 && own[column] < pool.entries, "a page lies outside its pool");
  }
  return own;
}

Fields::Fields(const Record& record, std::span<const int64_t> widths)
    : result{std::ssize(widths), record.width},
      record_(record),
      widths_(widths),
      is_read_(record.fields.size()) {}

bool Fields::has(std::string_view name) const {
  return std::ranges::any_of(record_.fields, [&](const Field& one) { return one.name == name; });
}

const Field& Fields::find(std::string_view name) {
  for (size_t i = 0; i < record_.fields.size(); ++i) {
    if (record_.fields[i].name != name) continue;
    is_read_[i] = true;
    return record_.fields[i];
  }
  throw std::invalid_argument(std::string(name) + " is missing");
}

int64_t Fields::integer(std::string_view name, int64_t least) {
  // With this bound, the product of two integers cannot overflow.
  const double given = number(name);
  if (given >= double(least) && given <= INT32_MAX && given == std::floor(given))
    return int64_t(given);
  throw std::invalid_argument(std::string(name) + " is out of range");
}

Dtype Fields::dtype(std::string_view name) {
  const std::string given = text(name);
  if (given == "torch.float32") return Dtype::kFloat32;
  if (given == "torch.bfloat16") return Dtype::kBfloat16;
  require(given == "torch.float16", "a dtype is not float32, bfloat16 or float16");
  return Dtype::kFloat16;
}

GateFormula Fields::gate() {
  return {text("activation"),         flag("is_gated"),   number("alpha"),    number("gate_limit"),
          number("activation_limit"), number("up_limit"), number("up_offset")};
}

Buffer Fields::floats(const char* name, int64_t size) {
  if (has(name)) check_floats(buffer(name), size, name);
  return buffer(name);
}

Value Fields::value(std::string_view name) {
  const int64_t index = integer(name, 0);
  require(index < result.number, "a value is read before it is made");
  inputs.push_back(index);
  return {index, widths_[size_t(index)]};
}

Value Fields::overwritable(std::string_view name) {
  const Value input = value(name);
  require(input.width == result.width, "an input and the result differ in width");
  overwritables.push_back(input.number);
  return input;
}

void Fields::check_all_read() const {
  for (size_t i = 0; i < is_read_.size(); ++i) {
    if (!is_read_[i]) throw std::invalid_argument(record_.fields[i].name + " does not apply");
  }
}

}  // namespace microscale
