// The arithmetic of the primitives that work on one row at a time.
#pragma once

#include "kernels/elementwise.h"

namespace microscale::MICROSCALE_ISA {

// Writes compute(at) for each vector of `count` values. at(p) loads the same vector of the row p.
template <class Compute>
inline void map_row(int64_t count, float* out, Compute compute) {
  const auto one = [&](int64_t i, int64_t end) {
    const auto at = [&]<class Type = std::integral_constant<Dtype, Dtype::kFloat32>>(
                        const void* row, Type = {}) {
      return load_partial<Type::value>(row, i, end);
    };
    store_partial(out, i, end, compute(at));
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) one(i, i + kLanes);
  if (i < count) one(i, count);
}

MICROSCALE_KERNEL inline void round_floats(const float* x, Dtype dtype, int64_t count, float* out) {
  with_dtype(dtype, [&](auto type) {
    map_row(count, out, [&](auto at) {
      float narrow[kLanes];
      store_floats<type()>(narrow, 0, at(x));
      return load_floats<type()>(narrow, 0);
    });
  });
}

MICROSCALE_KERNEL inline void add(const float* x, float x_factor, const float* y, float y_factor,
                                  int64_t count, float* out) {
  map_row(count, out,
          [&](auto at) { return multiply_add(at(y), splat(y_factor), at(x) * x_factor); });
}

MICROSCALE_KERNEL inline void scale(const float* x, float factor, const void* weight, Dtype dtype,
                                    int64_t count, float* out) {
  if (!weight) return map_row(count, out, [&](auto at) { return at(x) * factor; });
  with_dtype(dtype, [&](auto type) {
    map_row(count, out, [&](auto at) { return at(x) * factor * at(weight, type); });
  });
}

// Near zero the exponential form would cancel, so there it is the Taylor series, within 2^-23.
inline F32 hyperbolic_tangent(F32 x) {
  const F32 square = x * x;
  F32 series = splat(21844.0f / 6081075);
  for (const float term :
       {-1382.0f / 155925, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = multiply_add(series, square, splat(term));
  }
  const F32 far = splat(-2.0f) / (exponential(x + x) + 1.0f) + 1.0f;
  return where_less(square, splat(0.25f), x * series, far);
}

MICROSCALE_KERNEL inline void clamp(const float* x, float limit, bool is_soft, int64_t count,
                                    float* out) {
  const float inverse = 1 / limit;
  if (is_soft) {
    map_row(count, out, [&](auto at) { return hyperbolic_tangent(at(x) * inverse) * limit; });
  } else {
    map_row(count, out, [&](auto at) { return min(max(at(x), splat(-limit)), splat(limit)); });
  }
}

MICROSCALE_KERNEL inline void sigmoid_gate(const float* x, const float* logits, int64_t count,
                                           float* out) {
  map_row(count, out, [&](auto at) {
    return (x ? at(x) : splat(1.0f)) / (exponential(at(logits) * -1.0f) + 1.0f);
  });
}

MICROSCALE_KERNEL inline void softmax(const float* logits, int64_t count, float* out) {
  F32 largest = splat(logits[0]), total{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) largest = max(largest, load<float>(logits + i));
  float peak = largest_lane(largest);
  for (; i < count; ++i) peak = greater(peak, logits[i]);
  map_row(count, out, [&](auto at) { return exponential(at(logits) - peak); });
  for (i = 0; i < count; i += kLanes) total = total + load_partial(out, i, count);
  scale(out, 1 / reduce_sum(total), nullptr, Dtype::kNone, count, out);
}

MICROSCALE_KERNEL inline void rms_norm(const float* x, const void* weight, Dtype dtype,
                                       float offset, int64_t count, float epsilon, float* out) {
  const float factor = 1 / sqrtf(sum_of_squares(x, count) / float(count) + epsilon);
  if (!weight) return scale(x, factor, nullptr, dtype, count, out);
  with_dtype(dtype, [&](auto type) {
    map_row(count, out, [&](auto at) { return at(x) * factor * (at(weight, type) + offset); });
  });
}

// The compiler vectorizes these loops, including their tails, which partial rotation makes common.
MICROSCALE_KERNEL inline void apply_rope(const float* __restrict cos_sin, int64_t pairs,
                                         bool is_interleaved, float* __restrict x) {
  const auto rotate = [&](int64_t i, float& first, float& second) {
    const float a = first, b = second, cosine = cos_sin[i], sine = cos_sin[pairs + i];
    first = a * cosine - b * sine;
    second = b * cosine + a * sine;
  };
  if (is_interleaved) {
    for (int64_t i = 0; i < pairs; ++i) rotate(i, x[2 * i], x[2 * i + 1]);
  } else {
    for (int64_t i = 0; i < pairs; ++i) rotate(i, x[i], x[pairs + i]);
  }
}

}  // namespace microscale::MICROSCALE_ISA
