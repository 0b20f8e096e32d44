// The number formats, as the native code sees them. src/microscale/formats.py holds the same
// records, and the conformance tests keep the two in step.
#pragma once

#include <cstdint>

namespace microscale {

enum class Dtype : uint8_t { kNone, kFloat32, kBfloat16, kFloat16, kUint8, kInt64 };

struct Element {
  int bits;
  int mantissa_bits;
  int min_exponent;  // of the smallest normal value; subnormals share its step
  int emax;
  float largest;
  int largest_code;  // float magnitudes above this code are NaN or infinity
  bool has_infinity = false;
  bool is_integer = false;  // two's complement, in steps of 2^-mantissa_bits
};

inline constexpr Element kE2M1{4, 1, 0, 2, 6.0f, 0x07};
inline constexpr Element kE2M3{6, 3, 0, 2, 7.5f, 0x1F};
inline constexpr Element kE3M2{6, 2, -2, 4, 28.0f, 0x1F};
inline constexpr Element kE4M3{8, 3, -6, 8, 448.0f, 0x7E};
inline constexpr Element kE5M2{8, 2, -14, 15, 57344.0f, 0x7B, true};
inline constexpr Element kInt8{8, 6, 0, 0, 127.0f / 64, 0x7F, false, true};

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

inline constexpr Format kFormats[] = {
    {"mxfp8_e4m3", kE4M3, Scale::kE8M0, 32, 1, Rule::kRceil},
    {"mxfp8_e5m2", kE5M2, Scale::kE8M0, 32, 1, Rule::kRceil},
    {"mxfp6_e2m3", kE2M3, Scale::kE8M0, 32, 1, Rule::kEven},
    {"mxfp6_e3m2", kE3M2, Scale::kE8M0, 32, 1, Rule::kEven},
    {"mxfp4", kE2M1, Scale::kE8M0, 32, 1, Rule::kEven},
    {"mxint8", kInt8, Scale::kE8M0, 32, 1, Rule::kRceil},
    {"nvfp4", kE2M1, Scale::kE4M3, 16, 1, Rule::kAmax},
    {"fp8_g128", kE4M3, Scale::kFloat32, 128, 1, Rule::kAmax},
    {"fp8_b128", kE4M3, Scale::kFloat32, 128, 128, Rule::kAmax},
    {"fp4_g32", kE2M1, Scale::kFloat32, 32, 1, Rule::kAmax},
    {"fp4_g128", kE2M1, Scale::kFloat32, 128, 1, Rule::kAmax},
    {"int8_g32", kInt8, Scale::kFloat32, 32, 1, Rule::kAmax},
};
inline constexpr int kFormatCount = sizeof(kFormats) / sizeof(Format);

// Functions in headers that the kernels include are static. Otherwise the linker could keep the
// AVX2 copy of one and hand it to a processor without AVX2.

static constexpr int size_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::kInt64:
      return 8;
    case Dtype::kFloat32:
      return 4;
    case Dtype::kBfloat16:
    case Dtype::kFloat16:
      return 2;
    default:
      return 1;
  }
}

static constexpr int size_of(Scale scale) { return scale == Scale::kFloat32 ? 4 : 1; }

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace microscale
