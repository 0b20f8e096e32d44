// The number formats and dtypes of the native code.
#pragma once

#include <cstdint>

namespace microscale {

enum class Dtype : uint8_t { kNone, kFloat32, kBfloat16, kFloat16, kUint8, kInt64 };

struct Element {
  int bits;
  int mantissa_bits;
  int min_exponent;  // the exponent of the smallest normal value
  int emax;
  float largest;
  int largest_code;  // float magnitudes above this code are NaN or infinity
  bool has_infinity;
  bool is_integer;  // two's complement, in steps of 2^-mantissa_bits

  bool operator==(const Element&) const = default;
};

enum class Scale : uint8_t { kE8M0, kE4M3, kFloat32 };
enum class Rule : uint8_t { kFloor, kCeil, kEven, kRceil, kSearch, kAmax };

struct Format {
  const char* name;
  Element element;
  Scale scale;
  int block;
  int block_rows;
  Rule default_rule;
};

// csrc/generate_formats.py writes this file from src/microscale/formats.py at build time. It
// defines the elements (kE2M1, kInt8, ...) and kFormatRecords.
#include "format_table.inc"

// Functions in headers that the kernels include are static. Otherwise the linker could keep the
// AVX2 copy of such a function and call it on a processor without AVX2.

static constexpr int size_of(Dtype dtype) {
  if (dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16) return 2;
  return dtype == Dtype::kInt64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 1;
}

static constexpr int size_of(Scale scale) { return scale == Scale::kFloat32 ? 4 : 1; }

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace microscale
