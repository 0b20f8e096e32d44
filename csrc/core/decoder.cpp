// The decoder's steps on the CPU: the embedding, attention with RoPE and a KV cache, the MLP, the
// router and its experts, and the LM head. Prefill and decode run the same code.
#include <algorithm>
#include <cmath>

#include "core/gemm.h"

namespace microscale {
namespace {

// Returns 1 for a small job, which one thread finishes before the pool could wake, else `threads`.
int threads_for(int64_t values, int threads) { return values > (1 << 14) ? threads : 1; }

constexpr auto kIgnoreRow = [](int64_t, const float*) {};

// The work that every step shares: RMS norm of the residual, projections, and the residual add.
class Step {
 public:
  Step(const Residual& residual, const RmsNorm& norm, int64_t requested_threads)
      : table(kernels()),
        rows(residual.tokens),
        width(norm.weight.size),
        activation_format(residual.activation_format),
        threads(usable_threads(requested_threads)),
        hidden_(static_cast<float*>(residual.hidden.data)),
        multiplier_(float(residual.multiplier)),
        norm_(norm) {
    check_floats(norm.weight, width, "the norm's weight");
    check_buffer(residual.hidden, Dtype::kFloat32, checked_size({rows, width}), "hidden");
  }

  // Returns the normalized residual as a GEMM's input. Calls each(row, values) on every normalized
  // float32 row, possibly in parallel.
  TensorArgument normed(FunctionRef<void(int64_t, const float*)> each = kIgnoreRow) const {
    thread_local Scratch scratch;
    float* const values = scratch.take<float>(rows * width);
    parallel_for(threads_for(rows * width * 4, threads), rows, [&](int64_t row, int) {
      table.rms_norm(hidden_ + row * width, norm_.weight.data, norm_.weight.dtype, 0, width,
                     float(norm_.epsilon), values + row * width);
      each(row, values + row * width);
    });
    // Several GEMMs read these rows, so quantize them once here, for MX formats without padding.
    const Format* format = find_activation_format(activation_format);
    if (!format || format->scale != Scale::kE8M0 || width % format->block != 0) {
      return input(values, width);
    }
    thread_local Scratch quantized;
    const int64_t row_blocks = width / format->block, row_bytes = width / 8 * format->element.bits;
    const int64_t blocks = rows * row_blocks, bytes = rows * row_bytes;
    uint8_t* const codes = quantized.take<uint8_t>(bytes + blocks);
    parallel_for(threads_for(rows * width, threads), rows, [&](int64_t row, int) {
      table.encode({format, row_blocks, 1, 0, 1.0f}, format->default_rule, values + row * width,
                   Dtype::kFloat32, codes + row * row_bytes, codes + bytes + row * row_blocks);
    });
    const Buffer code_buffer{codes, bytes, Dtype::kUint8};
    const Buffer scale_buffer{codes + bytes, blocks, Dtype::kUint8};
    return {activation_format, 1, rows, width, code_buffer, scale_buffer, {}, false};
  }

  // Returns float32 [rows, columns] as a GEMM's input. The values are rounded to the model's dtype,
  // as its own layers would round them, unless the GEMM is going to quantize them.
  TensorArgument input(float* values, int64_t columns) const {
    Buffer buffer{values, rows * columns, Dtype::kFloat32};
    if (activation_format.empty() && norm_.weight.dtype != Dtype::kFloat32) {
      thread_local Scratch scratch;
      buffer = {scratch.take<uint16_t>(buffer.size), buffer.size, norm_.weight.dtype};
      parallel_for(threads_for(buffer.size, threads), rows, [&](int64_t row, int) {
        table.from_floats(values + row * columns, columns, element_at(buffer, row * columns),
                          buffer.dtype);
      });
    }
    return {"", 1, rows, columns, buffer, {}, {}, false};
  }

  // Writes linear(x) to `out`, as float32.
  void project(const TensorArgument& x, const Linear& linear, float* out) const {
    const Buffer buffer{out, checked_size({rows, linear.weight.rows}), Dtype::kFloat32};
    matmul(x, activation_format, linear.weight, {}, {}, linear.bias, buffer, threads);
  }

  // Adds linear(x) to the residual.
  void add_projection(const TensorArgument& x, const Linear& linear) const {
    require(linear.weight.rows == width, "a block's last matrix does not fit the hidden states");
    thread_local Scratch scratch;
    float* const values = scratch.take<float>(rows * width);
    project(x, linear, values);
    add(values);
  }

  // Adds float32 [rows, width] to the residual.
  void add(const float* values) const {
    parallel_for(threads_for(rows * width, threads), rows, [&](int64_t row, int) {
      float* const total = hidden_ + row * width;
      table.add(total, 1, values + row * width, multiplier_, width, total);
    });
  }

  const Kernels& table;
  const int64_t rows, width;
  const std::string& activation_format;
  const int threads;

 private:
  float* const hidden_;
  const float multiplier_;
  const RmsNorm norm_;
};

// In prefill, one attention task takes up to about this many query rows (tokens times heads).
constexpr int64_t kTaskRows = 48;

// A checked view of one layer's KV cache. core/kernels.h gives the layout.
class KvCache {
 public:
  KvCache(const LayerCache& cache, int64_t kv_heads)
      : slots(cache.slots),
        capacity(cache.capacity),
        padded_dim(round_up(cache.head_dim, kCacheTile)),
        keys_(cache.keys),
        values_(cache.values),
        kv_heads_(kv_heads) {
    const int64_t total = checked_size({slots, kv_heads, capacity, padded_dim});
    require(capacity % kCacheTile == 0, "the cache's capacity is not whole tiles");
    check_floats(keys_, total, "keys");
    check_buffer(values_, keys_.dtype, total, "values");
  }

  Dtype dtype() const { return keys_.dtype; }
  void* keys(int64_t slot, int64_t head) const { return element_at(keys_, first(slot, head)); }
  void* values(int64_t slot, int64_t head) const { return element_at(values_, first(slot, head)); }

  // Caches one position's key and value. Both, and the scratch `buffer`, hold padded_dim floats.
  void store(const Kernels& table, int64_t slot, int64_t head, int64_t position, const float* key,
             const float* value, void* buffer) const {
    const int64_t start = first(slot, head), lane = position % kCacheTile;
    table.from_floats(value, padded_dim, element_at(values_, start + position * padded_dim),
                      dtype());
    table.from_floats(key, padded_dim, buffer, dtype());
    void* const column = element_at(keys_, start + (position - lane) * padded_dim + lane);
    dtype() == Dtype::kFloat32 ? scatter_key<uint32_t>(buffer, column)
                               : scatter_key<uint16_t>(buffer, column);
  }

  const int64_t slots, capacity, padded_dim;

 private:
  int64_t first(int64_t slot, int64_t head) const {
    return (slot * kv_heads_ + head) * capacity * padded_dim;
  }

  template <class Word>
  void scatter_key(const void* from, void* to) const {
    for (int64_t d = 0; d < padded_dim; ++d) {
      static_cast<Word*>(to)[d * kCacheTile] = static_cast<const Word*>(from)[d];
    }
  }

  const Buffer keys_, values_;
  const int64_t kv_heads_;
};

// Applies QK norm per head or across all heads, according to the length of the norm's weight.
void norm_heads(const Kernels& table, const RmsNorm& norm, int64_t length, float* values) {
  const auto& [weight, epsilon] = norm;
  if (weight.dtype == Dtype::kNone) return;
  for (float* at = values; at < values + length; at += weight.size) {
    table.rms_norm(at, weight.data, weight.dtype, 0, weight.size, float(epsilon), at);
  }
}

void check_head_norm(const RmsNorm& norm, int64_t head_dim, int64_t length) {
  const Buffer& weight = norm.weight;
  if (weight.dtype == Dtype::kNone) return;
  check_floats(weight, weight.size == length ? length : head_dim, "a head's norm");
}

// Consecutive tokens of one sequence, which one attention task handles together.
struct Run {
  int64_t first_token, tokens;
};

std::vector<Run> find_runs(const std::vector<int64_t>& slots, const std::vector<int64_t>& positions,
                           int64_t max_tokens) {
  std::vector<Run> runs;
  for (size_t t = 0; t < slots.size(); ++t) {
    const bool follows = t > 0 && slots[t] == slots[t - 1] && positions[t] == positions[t - 1] + 1;
    if (!follows || runs.back().tokens == max_tokens) runs.push_back({int64_t(t), 0});
    ++runs.back().tokens;
  }
  return runs;
}

// Picks the top_k experts by logit, with ties going to the lower id, and overwrites `logits`. The
// routing weights are a softmax over all experts, or over those picked if `renormalizes`.
void pick_experts(float* logits, int64_t experts, int64_t top_k, bool renormalizes, int64_t* ids,
                  float* routing_weights) {
  const float largest = *std::max_element(logits, logits + experts);
  float total = 0;
  if (!renormalizes) {
    for (int64_t e = 0; e < experts; ++e) total += std::exp(logits[e] - largest);
  }
  for (int64_t k = 0; k < top_k; ++k) {
    float* const best = std::max_element(logits, logits + experts);
    ids[k] = best - logits;
    routing_weights[k] = std::exp(*best - largest);
    if (renormalizes) total += routing_weights[k];
    *best = -INFINITY;
  }
  for (int64_t k = 0; k < top_k; ++k) routing_weights[k] /= total;
}

// Normalizes and routes each token. The normalized rows are also written to `copy`, if not null.
TensorArgument route_rows(const Step& step, const MoeBlock& block, const Buffer& expert_ids,
                          float* routing_weights, float* copy) {
  const Buffer& router = block.router;
  const int64_t top_k = block.top_k, experts = router.size / std::max<int64_t>(step.width, 1);
  require(top_k > 0 && top_k <= experts, "top_k is not within the number of experts");
  check_floats(router, experts * step.width, "the router");
  check_buffer(expert_ids, Dtype::kInt64, checked_size({step.rows, top_k}), "expert_ids");

  thread_local Scratch scratch;
  float* const logits = scratch.take<float>(checked_size({step.rows, experts}));
  return step.normed([&](int64_t row, const float* normed) {
    float* const row_logits = logits + row * experts;
    step.table.dense_gemm(
        {normed, 1, 0, router.data, router.dtype, experts, step.width, row_logits, 0});
    pick_experts(row_logits, experts, top_k, block.renormalizes,
                 static_cast<int64_t*>(expert_ids.data) + row * top_k,
                 routing_weights + row * top_k);
    if (copy) std::copy_n(normed, step.width, copy + row * step.width);
  });
}

}  // namespace

void embed(const TensorArgument& argument, Buffer id_buffer, Buffer out) {
  const Tensor table(argument, Layout::kPanels);
  const std::vector<int64_t> ids = copy_indices(id_buffer, id_buffer.size, "ids");
  check_buffer(out, Dtype::kFloat32, checked_size({id_buffer.size, table.columns}), "out");
  for (const int64_t id : ids) require(id >= 0 && id < table.total_rows(), "an id is out of range");

  std::vector<uint8_t> codes(size_t(table.code_bytes)), scales(size_t(table.scale_bytes));
  std::vector<float> padded(size_t(table.depth));
  parallel_for(1, id_buffer.size, [&](int64_t row, int) {
    const int64_t id = ids[size_t(row)];
    unpack_row(table, id, codes.data(), scales.data());
    const Blocks blocks{table.format, table.depth / table.format->block, 1, 0,
                        table.global_scale(id)};
    kernels().decode(blocks, codes.data(), scales.data(), padded.data(), Dtype::kFloat32);
    std::copy_n(padded.data(), table.columns, static_cast<float*>(out.data) + row * table.columns);
  });
}

void attention_block(const Residual& residual, const AttentionBlock& block,
                     const LayerCache& layer_cache, Buffer slot_buffer, Buffer position_buffer,
                     Buffer cos_sin_buffer, int64_t requested_threads) {
  const Step step(residual, block.norm, requested_threads);
  const int64_t rows = step.rows, head_dim = layer_cache.head_dim, window = block.window;
  const int64_t query_width = block.q_proj.weight.rows, key_width = block.k_proj.weight.rows;
  const auto scale = float(block.scale), clip = float(block.clip_qkv);
  require(head_dim > 0 && head_dim % 2 == 0 && key_width > 0 && key_width % head_dim == 0 &&
              query_width > 0 && query_width % key_width == 0 &&
              block.v_proj.weight.rows == key_width && window > 0,
          "the queries, keys and values are not whole heads");
  const int64_t kv_heads = key_width / head_dim, group = query_width / key_width;
  check_head_norm(block.q_norm, head_dim, query_width);
  check_head_norm(block.k_norm, head_dim, key_width);
  const KvCache cache(layer_cache, kv_heads);
  const std::vector<int64_t> slots = copy_indices(slot_buffer, rows, "slots");
  const std::vector<int64_t> positions = copy_indices(position_buffer, rows, "positions");
  check_buffer(cos_sin_buffer, Dtype::kFloat32, checked_size({rows, head_dim}), "cos_sin");
  const auto* const cos_sin = static_cast<const float*>(cos_sin_buffer.data);
  int64_t longest = 0;
  for (size_t t = 0; t < slots.size(); ++t) {
    require(slots[t] >= 0 && slots[t] < cache.slots && positions[t] >= 0 &&
                positions[t] < cache.capacity,
            "a token lies outside the cache");
    longest = std::max(longest, round_up(positions[t] + 1, kCacheTile));
  }
  if (rows == 0) return;

  const int64_t padded_dim = cache.padded_dim;
  const int64_t task_tokens = std::max<int64_t>(kTaskRows / group, 1);
  const int64_t task_rows = round_up(task_tokens * group, kCacheTile);
  const int64_t thread_floats = 2 * task_rows * padded_dim + kAttentionRows * longest;
  thread_local Scratch scratch, float_scratch, span_scratch;
  float* const queries = scratch.take<float>(checked_size({rows, query_width + 2 * key_width}));
  float *const keys = queries + rows * query_width, *const values = keys + rows * key_width;
  float* const thread_memory = float_scratch.take<float>(step.threads * thread_floats);
  PositionRange* const thread_spans = span_scratch.take<PositionRange>(step.threads * task_rows);
  const Kernels& table = step.table;

  const TensorArgument normed = step.normed();
  step.project(normed, block.q_proj, queries);
  step.project(normed, block.k_proj, keys);
  step.project(normed, block.v_proj, values);

  // Apply QK norm, clipping and RoPE, and append the keys and values to the KV cache.
  const int threads = threads_for(4 * rows * query_width, step.threads);
  parallel_for(threads, rows, [&](int64_t t, int thread) {
    float *const query = queries + t * query_width, *const key = keys + t * key_width;
    float* const value = values + t * key_width;
    norm_heads(table, block.q_norm, query_width, query);
    norm_heads(table, block.k_norm, key_width, key);
    for (const std::span<float> part :
         {std::span(query, size_t(query_width)), std::span(key, size_t(key_width)),
          std::span(value, size_t(key_width))}) {
      for (float& x : part.first(clip > 0 ? part.size() : 0)) x = std::clamp(x, -clip, clip);
    }
    const float* const cosines = cos_sin + t * head_dim;
    for (int64_t at = 0; at < query_width; at += head_dim) {
      table.apply_rope(cosines, head_dim / 2, false, query + at);
    }
    float* const padded = thread_memory + thread * thread_floats;
    std::fill_n(padded, 2 * padded_dim, 0.0f);
    for (int64_t head = 0; head < kv_heads; ++head) {
      std::copy_n(key + head * head_dim, head_dim, padded);
      std::copy_n(value + head * head_dim, head_dim, padded + padded_dim);
      table.apply_rope(cosines, head_dim / 2, false, padded);
      cache.store(table, slots[size_t(t)], head, positions[size_t(t)], padded, padded + padded_dim,
                  padded + 2 * padded_dim);
    }
  });

  // A task runs attention for one KV head and consecutive tokens. Its output replaces the queries.
  const std::vector<Run> runs = find_runs(slots, positions, task_tokens);
  parallel_for(step.threads, kv_heads * std::ssize(runs), [&](int64_t index, int thread) {
    const int64_t head = index / std::ssize(runs);
    const Run run = runs[size_t(index % std::ssize(runs))];
    float* const gathered = thread_memory + thread * thread_floats;
    float* const out = gathered + task_rows * padded_dim;
    PositionRange* const spans = thread_spans + thread * task_rows;
    const auto query_at = [&](int64_t row) {
      const int64_t token = run.first_token + row / group;
      return queries + token * query_width + (head * group + row % group) * head_dim;
    };
    const int64_t count = run.tokens * group, slot = slots[size_t(run.first_token)];
    for (int64_t row = 0; row < count; ++row) {
      float* const to = gathered + row * padded_dim;
      std::transform(query_at(row), query_at(row) + head_dim, to,
                     [&](float x) { return x * scale; });
      std::fill(to + head_dim, to + padded_dim, 0.0f);
      const int64_t end = positions[size_t(run.first_token + row / group)] + 1;
      spans[row] = {std::max<int64_t>(end - window, 0), end};
    }
    table.attend({gathered, spans, count, cache.keys(slot, head), cache.values(slot, head),
                  cache.dtype(), padded_dim, out + task_rows * padded_dim, out});
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(out + row * padded_dim, head_dim, query_at(row));
  });

  step.add_projection(step.input(queries, query_width), block.o_proj);
}

void mlp_block(const Residual& residual, const MlpBlock& block, int64_t threads) {
  const Step step(residual, block.norm, threads);
  const Gate gate = find_gate(block.activation);
  const int64_t width = block.gate_proj.weight.rows, size = checked_size({step.rows, width});
  require(gate.is_gated, "an MLP block needs a gated activation");
  require(block.up_proj.weight.rows == width, "the gate and up differ in their rows");

  thread_local Scratch scratch;
  float *const gates = scratch.take<float>(2 * size), *const ups = gates + size;
  const TensorArgument normed = step.normed();
  step.project(normed, block.gate_proj, gates);
  step.project(normed, block.up_proj, ups);
  parallel_for(threads_for(4 * size, step.threads), step.rows, [&](int64_t row, int) {
    step.table.apply_gate(gate, gates + row * width, ups + row * width, width, gates + row * width);
  });
  step.add_projection(step.input(gates, width), block.down_proj);
}

void moe_block(const Residual& residual, const MoeBlock& block, Buffer expert_ids,
               int64_t threads) {
  const Step step(residual, block.norm, threads);
  const int64_t size = step.rows * step.width, choices = checked_size({step.rows, block.top_k});

  thread_local Scratch scratch;
  float *const out = scratch.take<float>(size + choices), *const routing_weights = out + size;
  const TensorArgument x = route_rows(step, block, expert_ids, routing_weights, nullptr);
  moe(x, step.activation_format, block.experts, block.top_k, expert_ids,
      {routing_weights, choices, Dtype::kFloat32}, {out, size, Dtype::kFloat32}, threads);
  step.add(out);
}

void route(const Residual& residual, const MoeBlock& block, Buffer normed, Buffer expert_ids,
           Buffer routing_weights, int64_t threads) {
  const Step step(residual, block.norm, threads);
  check_buffer(normed, Dtype::kFloat32, step.rows * step.width, "normed");
  check_buffer(routing_weights, Dtype::kFloat32, expert_ids.size, "routing_weights");
  route_rows(step, block, expert_ids, static_cast<float*>(routing_weights.data),
             static_cast<float*>(normed.data));
}

void lm_head(const Residual& residual, const RmsNorm& norm, const Linear& head, Buffer logits,
             int64_t threads) {
  const Step step(residual, norm, threads);
  const int64_t width = step.width, vocabulary = head.weight.rows;
  check_buffer(logits, Dtype::kFloat32, checked_size({step.rows, vocabulary}), "logits");
  if (!head.weight.format.empty())
    return step.project(step.normed(), head, static_cast<float*>(logits.data));

  require(width > 0 && step.activation_format.empty() && head.bias.dtype == Dtype::kNone,
          "a float head takes unquantized inputs and no bias");
  const Buffer weight = head.weight.codes, normed = step.normed().codes;
  check_floats(weight, checked_size({vocabulary, width}), "head");
  thread_local Scratch scratch;
  float* const x = scratch.take<float>(normed.size);
  step.table.to_floats(normed.data, normed.dtype, normed.size, x);

  constexpr int64_t kTaskRows = 32;  // Weight rows per task, few enough to stay in L2.
  parallel_for(step.threads, ceil_div(vocabulary, kTaskRows), [&](int64_t task, int) {
    const int64_t first = task * kTaskRows;
    step.table.dense_gemm({x, step.rows, width, element_at(weight, first * width), weight.dtype,
                           std::min(kTaskRows, vocabulary - first), width,
                           static_cast<float*>(logits.data) + first, vocabulary});
  });
}

}  // namespace microscale
