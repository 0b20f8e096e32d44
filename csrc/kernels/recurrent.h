// The recurrent primitives. A token's arithmetic is the same in prefill and in decode, and states
// are float32, so the way that a sequence is chunked changes no bit.
#pragma once

#include "kernels/rowwise.h"

namespace microscale::MICROSCALE_ISA {

// With `taps` as a constant, the compiler turns the transposition into shuffles.
template <class Count>
inline void convolve_with(const Convolution& task, Count taps) {
  const int64_t columns = task.columns, kept = taps - 1;
  alignas(64) float weights[kMaxTaps * kConvColumns], by_tap[kMaxTaps][kConvColumns];
  to_floats(task.weight, task.dtype, columns * taps, weights);
  for (int64_t i = 0; i < columns; ++i) {
    for (int tap = 0; tap < taps; ++tap) by_tap[tap][i] = weights[i * taps + tap];
  }

  // The inputs are the state's rows, and then those of x.
  const auto input = [&](int64_t row) -> const float* {
    return row < kept ? task.state + row * task.stride : task.x + (row - kept) * task.stride;
  };
  for (int64_t token = 0; token < task.tokens; ++token) {
    const float* rows[kMaxTaps];
    for (int tap = 0; tap < taps; ++tap) rows[tap] = input(token + tap);
    map_row(columns, task.out + token * task.stride, [&](auto at) {
      F32 sum = at(task.bias);
      for (int tap = 0; tap < taps; ++tap) sum = multiply_add(at(rows[tap]), at(by_tap[tap]), sum);
      return sum / (exponential(sum * -1.0f) + 1.0f);
    });
  }
  for (int64_t row = 0; row < kept; ++row) {
    std::memcpy(task.state + row * task.stride, input(task.tokens + row),
                size_t(columns) * sizeof(float));
  }
}

MICROSCALE_KERNEL inline void convolve(const Convolution& task) {
  if (task.taps == 4) return convolve_with(task, std::integral_constant<int, 4>{});
  convolve_with(task, int(task.taps));
}

MICROSCALE_KERNEL inline void delta_rule(const DeltaRule& task) {
  const int64_t key_dim = task.key_dim, depth = round_up(key_dim, kLanes);
  const auto normalize = [&](const float* x, float factor, float* to) {
    factor /= sqrtf(sum_of_squares(x, key_dim) + 1e-6f);
    for (int64_t i = 0; i < depth; i += kLanes) store(to + i, load_partial(x, i, key_dim) * factor);
  };
  for (int64_t t = 0; t < task.tokens; ++t) {
    float* const to = task.scratch + 2 * t * depth;
    normalize(task.q + t * task.key_stride, 1 / sqrtf(float(key_dim)), to);
    normalize(task.k + t * task.key_stride, 1, to + depth);
  }

  // Returns the sum of factors[i] * row(i), in four chains that hide the FMA latency.
  const auto weighted_sum = [&](const float* factors, auto row) {
    F32 sums[4] = {};
    for (int64_t i = 0; i < depth; i += 4) {
      unroll<4>([&](int j) { sums[j] = multiply_add(row(i + j), splat(factors[i + j]), sums[j]); });
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  };
  for (int64_t column = 0; column < task.value_dim; column += kLanes) {
    float* const strip = task.state + column * depth;
    for (int64_t t = 0; t < task.tokens; ++t) {
      const float *const q = task.scratch + 2 * t * depth, *const k = q + depth;
      const F32 decay = splat(task.decay[t]);
      const F32 recalled =
          weighted_sum(k, [&](int64_t i) { return load<float>(strip + i * kLanes); });
      const F32 value = load_partial(task.v + t * task.value_stride, column, task.value_dim);
      const F32 delta = (value - recalled * decay) * task.beta[t];
      const auto update = [&](int64_t i) {
        const F32 row = multiply_add(delta, splat(k[i]), load<float>(strip + i * kLanes) * decay);
        store(strip + i * kLanes, row);
        return row;
      };
      const auto update_and_prefetch = [&](int64_t i) {
        prefetch_to_keep(strip, uint64_t(depth + i) * sizeof(F32));  // from the next strip
        return update(i);
      };
      const F32 result = t == 0 ? weighted_sum(q, update_and_prefetch) : weighted_sum(q, update);
      store_partial(task.out + t * task.value_stride, column, task.value_dim, result);
    }
  }
}

}  // namespace microscale::MICROSCALE_ISA
