// A decoder's attention: norm, project, rotate, store in the cache, attend, project and add.
#include <algorithm>

#include "core/block.h"

namespace microscale {
namespace {

// Tokens of one sequence share a pass over its cache, up to about this many queries.
constexpr int64_t kTaskRows = 48;

class Cache {
 public:
  Cache(const CacheArgument& argument, int64_t heads, int64_t head_size)
      : slots(std::get<2>(argument)),
        capacity(std::get<3>(argument)),
        size(round_up(head_size, kCacheTile)),
        keys_(std::get<0>(argument)),
        values_(std::get<1>(argument)),
        heads_(heads) {
    const int64_t total = checked_size({slots, heads, capacity, size});
    require(capacity % kCacheTile == 0, "the cache's capacity is not whole tiles");
    check_floats(keys_, total, "keys");
    check_buffer(values_, keys_.dtype, total, "values");
  }

  Dtype dtype() const { return keys_.dtype; }
  void* keys(int64_t slot, int64_t head) const { return element_at(keys_, first(slot, head)); }
  void* values(int64_t slot, int64_t head) const { return element_at(values_, first(slot, head)); }

  // `key` and `value` are padded to `size`, and `room` holds as much.
  void store(const Kernels& table, int64_t slot, int64_t head, int64_t position, const float* key,
             const float* value, void* room) const {
    const int64_t start = first(slot, head), lane = position % kCacheTile;
    table.from_floats(value, size, element_at(values_, start + position * size), dtype());
    table.from_floats(key, size, room, dtype());
    void* const column = element_at(keys_, start + (position - lane) * size + lane);
    dtype() == Dtype::kFloat32 ? spread<uint32_t>(room, column) : spread<uint16_t>(room, column);
  }

  const int64_t slots, capacity, size;

 private:
  int64_t first(int64_t slot, int64_t head) const {
    return (slot * heads_ + head) * capacity * size;
  }

  template <class Word>
  void spread(const void* from, void* to) const {
    for (int64_t d = 0; d < size; ++d) {
      static_cast<Word*>(to)[d * kCacheTile] = static_cast<const Word*>(from)[d];
    }
  }

  const Buffer keys_, values_;
  const int64_t heads_;
};

// Norms each head by itself or all of them together, whichever the weight's length says.
void norm_heads(const Kernels& table, const NormArgument& norm, int64_t length, float* values) {
  const auto& [weight, epsilon] = norm;
  if (weight.dtype == Dtype::kNone) return;
  for (float* at = values; at < values + length; at += weight.size) {
    table.rms_norm(at, weight.data, weight.dtype, weight.size, float(epsilon), at);
  }
}

void check_head_norm(const NormArgument& norm, int64_t head_size, int64_t length) {
  const Buffer& weight = std::get<0>(norm);
  if (weight.dtype == Dtype::kNone) return;
  check_floats(weight, weight.size == length ? length : head_size, "a head's norm");
}

struct Run {
  int64_t first_token, tokens;
};

std::vector<Run> find_runs(const std::vector<int64_t>& slots, const std::vector<int64_t>& positions,
                           int64_t most_tokens) {
  std::vector<Run> runs;
  for (size_t t = 0; t < slots.size(); ++t) {
    const bool follows = t > 0 && slots[t] == slots[t - 1] && positions[t] == positions[t - 1] + 1;
    if (!follows || runs.back().tokens == most_tokens) runs.push_back({int64_t(t), 0});
    ++runs.back().tokens;
  }
  return runs;
}

}  // namespace

void attention_block(const StreamArgument& stream, const AttentionArgument& attention,
                     const CacheArgument& cache_argument, const TokensArgument& tokens,
                     int64_t requested_threads) {
  const Block block(stream, std::get<0>(attention), requested_threads);
  const MatrixArgument* const projections[] = {&std::get<1>(attention), &std::get<2>(attention),
                                               &std::get<3>(attention)};
  const NormArgument &query_norm = std::get<5>(attention), &key_norm = std::get<6>(attention);
  const HeadsArgument& settings = std::get<7>(attention);
  const int64_t head_size = std::get<0>(settings), window = std::get<3>(settings);
  const auto scale = float(std::get<1>(settings)), clip = float(std::get<2>(settings));

  const int64_t rows = block.rows, query_width = rows_of(*projections[0]);
  const int64_t key_width = rows_of(*projections[1]);
  require(head_size > 0 && head_size % 2 == 0 && key_width > 0 && key_width % head_size == 0 &&
              query_width > 0 && query_width % key_width == 0 &&
              rows_of(*projections[2]) == key_width && window > 0,
          "the queries, keys and values are not whole heads");
  const int64_t heads = key_width / head_size, group = query_width / key_width;
  check_head_norm(query_norm, head_size, query_width);
  check_head_norm(key_norm, head_size, key_width);
  const Cache cache(cache_argument, heads, head_size);
  const std::vector<int64_t> slots = copy_indices(std::get<0>(tokens), rows, "slots");
  const std::vector<int64_t> positions = copy_indices(std::get<1>(tokens), rows, "positions");
  check_buffer(std::get<2>(tokens), Dtype::kFloat32, checked_size({rows, head_size}), "rotations");
  const auto* const rotations = static_cast<const float*>(std::get<2>(tokens).data);
  int64_t longest = 0;
  for (size_t t = 0; t < slots.size(); ++t) {
    require(slots[t] >= 0 && slots[t] < cache.slots && positions[t] >= 0 &&
                positions[t] < cache.capacity,
            "a token lies outside the cache");
    longest = std::max(longest, round_up(positions[t] + 1, kCacheTile));
  }
  if (rows == 0) return;

  const int64_t size = cache.size, task_tokens = std::max<int64_t>(kTaskRows / group, 1);
  const int64_t task_rows = round_up(task_tokens * group, kCacheTile);
  const int64_t thread_floats = 2 * task_rows * size + kAttentionRows * longest;
  thread_local Scratch scratch, float_scratch, span_scratch;
  float* const queries = scratch.take<float>(checked_size({rows, query_width + 2 * key_width}));
  float *const keys = queries + rows * query_width, *const values = keys + rows * key_width;
  float* const thread_memory = float_scratch.take<float>(block.threads * thread_floats);
  Span* const thread_spans = span_scratch.take<Span>(block.threads * task_rows);
  const Kernels& table = block.table;

  block.project(block.normed(), projections, queries);

  const int threads = threads_for(4 * rows * query_width, block.threads);
  parallel_for(threads, rows, [&](int64_t t, int thread) {
    float *const query = queries + t * query_width, *const key = keys + t * key_width;
    float* const value = values + t * key_width;
    norm_heads(table, query_norm, query_width, query);
    norm_heads(table, key_norm, key_width, key);
    for (const std::span<float> part :
         {std::span(query, size_t(query_width)), std::span(key, size_t(key_width)),
          std::span(value, size_t(key_width))}) {
      for (float& x : part.first(clip > 0 ? part.size() : 0)) x = std::clamp(x, -clip, clip);
    }
    const float *const cosines = rotations + t * head_size, *const sines = cosines + head_size / 2;
    for (int64_t at = 0; at < query_width; at += head_size) {
      table.rotate(cosines, sines, head_size / 2, query + at);
    }
    float* const padded = thread_memory + thread * thread_floats;
    std::fill_n(padded, 2 * size, 0.0f);
    for (int64_t head = 0; head < heads; ++head) {
      std::copy_n(key + head * head_size, head_size, padded);
      std::copy_n(value + head * head_size, head_size, padded + size);
      table.rotate(cosines, sines, head_size / 2, padded);
      cache.store(table, slots[size_t(t)], head, positions[size_t(t)], padded, padded + size,
                  padded + 2 * size);
    }
  });

  // Each task's results take the place of its queries.
  const std::vector<Run> runs = find_runs(slots, positions, task_tokens);
  parallel_for(block.threads, heads * std::ssize(runs), [&](int64_t index, int thread) {
    const int64_t head = index / std::ssize(runs);
    const Run run = runs[size_t(index % std::ssize(runs))];
    float* const gathered = thread_memory + thread * thread_floats;
    float* const out = gathered + task_rows * size;
    Span* const spans = thread_spans + thread * task_rows;
    const auto place = [&](int64_t row) {
      const int64_t token = run.first_token + row / group;
      return queries + token * query_width + (head * group + row % group) * head_size;
    };
    const int64_t count = run.tokens * group, slot = slots[size_t(run.first_token)];
    for (int64_t row = 0; row < count; ++row) {
      float* const to = gathered + row * size;
      std::transform(place(row), place(row) + head_size, to, [&](float x) { return x * scale; });
      std::fill(to + head_size, to + size, 0.0f);
      const int64_t end = positions[size_t(run.first_token + row / group)] + 1;
      spans[row] = {std::max<int64_t>(end - window, 0), end};
    }
    table.attend({gathered, spans, count, cache.keys(slot, head), cache.values(slot, head),
                  cache.dtype(), size, out + task_rows * size, out});
    for (int64_t row = 0; row < count; ++row) std::copy_n(out + row * size, head_size, place(row));
  });

  block.add_projection(block.input(queries, query_width), std::get<4>(attention));
}

}  // namespace microscale
