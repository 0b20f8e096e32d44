// The steps around an expert-parallel all-to-all: choosing each rank's tokens, and sorting received
// tokens by expert. In PyTorch, their dozens of small operations take longer than the all-to-all.
#include <algorithm>
#include <cstring>
#include <utility>

#include "core/bits.h"
#include "core/runtime.h"
#include "core/tensor.h"

namespace microscale {
namespace {

// A checked view of ByteColumns.
struct Columns {
  Columns(const ByteColumns& argument, int64_t bytes) {
    const auto& [matrix, row_count, first] = argument;
    checked_size({first}), checked_size({bytes});
    rows = row_count;
    stride = rows > 0 ? matrix.size / rows : 0;
    check_buffer(matrix, Dtype::kUint8, checked_size({rows, stride}), "a matrix of bytes");
    require(rows == 0 || first + bytes <= stride, "the columns lie past the end of a row");
    data = static_cast<uint8_t*>(matrix.data) + (rows > 0 ? first : 0);
  }

  uint8_t* row(int64_t index) const { return data + index * stride; }

  uint8_t* data;
  int64_t rows, stride;
};

int64_t* indices_to_fill(const Buffer& buffer, int64_t size, const char* name) {
  check_buffer(buffer, Dtype::kInt64, size, name);
  return static_cast<int64_t*>(buffer.data);
}

}  // namespace

void find_route(Buffer expert_ids, int64_t top_k, Buffer first_buffer, Buffer order_buffer,
                Buffer count_buffer) {
  const int64_t ranks = count_buffer.size, tokens = top_k > 0 ? expert_ids.size / top_k : 0;
  const auto ids = copy_indices(expert_ids, checked_size({tokens, top_k}), "expert_ids");
  const auto first_experts = copy_indices(first_buffer, ranks + 1, "first_experts");
  require(first_experts[0] == 0 && std::ranges::is_sorted(first_experts),
          "first_experts must rise from 0");
  int64_t* order = indices_to_fill(order_buffer, tokens * std::min(top_k, ranks), "order");
  int64_t* const counts = indices_to_fill(count_buffer, ranks, "counts");

  std::vector<std::vector<int64_t>> needed{size_t(ranks)};
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
      const int64_t id = ids[size_t(choice)];
      if (id == -1) continue;
      if (id < 0 || id >= first_experts.back()) {
        throw std::invalid_argument("expert_ids holds " + std::to_string(id) + ", outside -1 to " +
                                    std::to_string(first_experts.back() - 1));
      }
      auto& own =
          needed[size_t(std::ranges::upper_bound(first_experts, id) - first_experts.begin() - 1)];
      if (own.empty() || own.back() != token) own.push_back(token);
    }
  }
  for (size_t rank = 0; rank < needed.size(); ++rank) {
    order = std::ranges::copy(needed[rank], order).out;
    counts[rank] = int64_t(needed[rank].size());
  }
}

void gather_rows(const ByteColumns& source_argument, Buffer source_row_buffer,
                 const ByteColumns& out_argument, int64_t bytes, int64_t threads) {
  const Columns source(source_argument, bytes), out(out_argument, bytes);
  const auto source_rows = copy_indices(source_row_buffer, out.rows, "source_rows");
  for (const int64_t row : source_rows)
    require(row >= 0 && row < source.rows, "a row is out of range");
  if (bytes == 0) return;

  constexpr int64_t kTaskBytes = 1 << 18;
  const int64_t task_rows = ceil_div(kTaskBytes, bytes);
  parallel_for(usable_threads(threads), ceil_div(out.rows, task_rows), [&](int64_t task, int) {
    for (int64_t i = task * task_rows; i < std::min(out.rows, (task + 1) * task_rows); ++i) {
      std::memmove(out.row(i), source.row(source_rows[size_t(i)]), size_t(bytes));
    }
  });
}

void sort_choices(const ByteColumns& id_argument, int64_t top_k, int64_t first,
                  Buffer source_row_buffer, Buffer position_buffer, Buffer count_buffer,
                  Buffer end_buffer) {
  const Columns ids(id_argument, checked_size({top_k, sizeof(int32_t)}));
  const int64_t choices = checked_size({ids.rows, top_k}), experts = count_buffer.size;
  checked_size({first});
  int64_t* const source_rows = indices_to_fill(source_row_buffer, choices, "source_rows");
  int64_t* const positions = indices_to_fill(position_buffer, choices, "positions");
  int64_t* const counts = indices_to_fill(count_buffer, experts, "counts");
  int64_t* const ends = indices_to_fill(end_buffer, experts, "ends");

  // A counting sort, whose last bucket is for the choices of other ranks' experts.
  std::vector<size_t> buckets;
  std::vector<int64_t> next(size_t(experts + 1));
  buckets.reserve(size_t(choices));
  for (int64_t row = 0; row < ids.rows; ++row) {
    for (int64_t j = 0; j < top_k; ++j) {
      const int64_t expert = read<int32_t>(ids.row(row) + j * int64_t{sizeof(int32_t)}) - first;
      buckets.push_back(std::min(size_t(expert), size_t(experts)));
      ++next[buckets.back()];
    }
  }
  for (int64_t expert = 0, end = 0; expert <= experts; ++expert) {
    const int64_t count = std::exchange(next[size_t(expert)], end);
    end += count;
    if (expert < experts) counts[expert] = count, ends[expert] = end;
  }
  for (int64_t row = 0, choice = 0; row < ids.rows; ++row) {
    for (int64_t j = 0; j < top_k; ++j, ++choice) {
      const size_t bucket = buckets[size_t(choice)];
      const int64_t place = next[bucket]++;
      source_rows[place] = row;
      positions[choice] = bucket < size_t(experts) ? place : -1;
    }
  }
}

}  // namespace microscale
