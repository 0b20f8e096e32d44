// Loading and storing float32, bfloat16 and float16 as vectors of float32.
#pragma once

#include "core/kernels.h"
#include "isa/vector.h"

namespace microscale::MICROSCALE_ISA {

// Calls body(dtype) with a float dtype as a compile-time constant.
template <class Body>
inline void with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) {
    body(std::integral_constant<Dtype, Dtype::kFloat32>{});
  } else if (dtype == Dtype::kBfloat16) {
    body(std::integral_constant<Dtype, Dtype::kBfloat16>{});
  } else {
    body(std::integral_constant<Dtype, Dtype::kFloat16>{});
  }
}

template <Dtype kDtype>
inline F32 load_floats(const void* base, int64_t index) {
  if constexpr (kDtype == Dtype::kFloat32) {
    return load<float>(static_cast<const float*>(base) + index);
  } else {
    return from_parts<float>([&](int i) {
      const uint16_t* from = static_cast<const uint16_t*>(base) + index + i * kRegisterLanes;
      return kDtype == Dtype::kFloat16 ? load_halves(from) : Reg<float>(load_words(from) << 16);
    });
  }
}

template <Dtype kDtype>
inline void store_floats(void* base, int64_t index, F32 v) {
  if constexpr (kDtype == Dtype::kFloat32) {
    store(static_cast<float*>(base) + index, v);
  } else if constexpr (kDtype == Dtype::kFloat16) {
    uint16_t* to = static_cast<uint16_t*>(base) + index;
    unroll<kParts>([&](int i) { store_halves(v.part[i], to + i * kRegisterLanes); });
  } else {
    uint16_t* to = static_cast<uint16_t*>(base) + index;
    const U32 bits = view<uint32_t>(v);
    const U32 nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    const U32 words = where_less(splat(int32_t(kInfinityBits)), magnitude_bits(v),
                                 splat(kNanBits >> 16), nearest_even);
    unroll<kParts>([&](int i) { store_words(words.part[i], to + i * kRegisterLanes); });
  }
}

// Like load_floats and store_floats, but touching nothing from element `end` on.
template <Dtype kDtype = Dtype::kFloat32>
inline F32 load_until(const void* base, int64_t index, int64_t end) {
  if (index + kLanes <= end) return load_floats<kDtype>(base, index);
  std::conditional_t<kDtype == Dtype::kFloat32, float, uint16_t> tail[kLanes] = {};
  std::memcpy(tail, static_cast<const char*>(base) + index * size_of(kDtype),
              size_t(end - index) * size_of(kDtype));
  return load_floats<kDtype>(tail, 0);
}

template <Dtype kDtype = Dtype::kFloat32>
inline void store_until(void* base, int64_t index, int64_t end, F32 v) {
  if (index + kLanes <= end) return store_floats<kDtype>(base, index, v);
  std::conditional_t<kDtype == Dtype::kFloat32, float, uint16_t> tail[kLanes];
  store_floats<kDtype>(tail, 0, v);
  std::memcpy(static_cast<char*>(base) + index * size_of(kDtype), tail,
              size_t(end - index) * size_of(kDtype));
}

MICROSCALE_KERNEL inline void to_floats(const void* from, Dtype dtype, int64_t count, float* to) {
  with_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store_until(to, i, count, load_until<type()>(from, i, count));
    }
  });
}

MICROSCALE_KERNEL inline void from_floats(const float* from, int64_t count, void* to, Dtype dtype) {
  with_dtype(dtype, [&](auto type) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store_until<type()>(to, i, count, load_until(from, i, count));
    }
  });
}

MICROSCALE_KERNEL inline void write_sums(const float* sums, int rows, const Output& out) {
  with_dtype(out.dtype, [&](auto type) {
    for (int row = 0; row < rows; ++row) {
      void* to = static_cast<char*>(out.first) + row * out.row_stride * size_of(type());
      for (int i = 0; i < out.columns; i += kLanes) {
        F32 sum = load<float>(sums + i * rows + row * kLanes);
        if (out.factors) sum = sum * load_until(out.factors, i, out.columns);
        if (out.bias) sum = sum + load_until(out.bias, i, out.columns);
        store_until<type()>(to, i, out.columns, sum);
      }
    }
  });
}

MICROSCALE_KERNEL inline void add_scaled(const float* from, float factor, int64_t count,
                                         float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const F32 sum =
        multiply_add(load_until(from, i, count), splat(factor), load_until(to, i, count));
    store_until(to, i, count, sum);
  }
}

}  // namespace microscale::MICROSCALE_ISA
