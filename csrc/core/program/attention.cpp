// Paged attention. A sequence is cut into partitions at fixed positions. Each gives a query a
// partial result (see core/kernels.h), and those are merged in order of position. So it changes no
// bit how a sequence was chunked, or whether one thread or many computed a query's partitions.
#include <cmath>

#include "core/program/kv_cache.h"

namespace microscale {
namespace {

// A "query row" is one head of one token. A task takes up to kTaskRows of them over each partition
// while that is in L2. Fewer than kLeastRows would not fill the kernel's registers.
constexpr int64_t kTaskRows = 48, kLeastRows = 6;

// Consecutive query rows of one run and one KV head, numbered token * group + head in the group.
struct Queries {
  const Run* run;
  const int64_t* pages;
  int64_t head, first, count;
  int64_t first_partition, partitions;
  // If each partition is a task of its own, where their partials go, and how many are unfinished.
  int64_t shared_offset, unfinished;
};

struct Task {
  size_t queries;
  int64_t partition;  // counted from the queries' first, or -1 for all of them
};

// One thread's memory.
struct Workspace {
  float *queries, *partials, *merged, *pages;
};

class PagedAttention : public Operation {
 public:
  explicit PagedAttention(Fields& fields)
      : cache_(fields),
        q_(fields.value("q")),
        out_(fields.result),
        writes_(fields.has("k")),
        k_(writes_ ? fields.value("k") : q_),
        v_(writes_ && !cache_.layout.is_latent ? fields.value("v") : k_),
        pool_(fields.integer("pool", 0)),
        table_(fields.integer("table", 0)),
        window_(fields.has("window") ? fields.integer("window") : INT32_MAX),
        group_(q_.width / (cache_.heads * cache_.key_dim)),
        // Quantized pages are decoded to float32, so fewer of them fit L2.
        partition_pages_(cache_.format ? kPartitionPages / 2 : kPartitionPages),
        partial_floats_(cache_.layout.value_dim + kPartialTail),
        scale_(fields.real("scale")),
        sinks_(fields.floats("sinks", cache_.heads * group_)) {
    const int64_t key_width = cache_.heads * cache_.key_dim;
    const int64_t value_width = cache_.heads * cache_.value_dim;
    require(q_.width == group_ * key_width && out_.width == checked_size({group_, value_width}) &&
                (!writes_ || k_.width == key_width) &&
                (!writes_ || cache_.layout.is_latent || v_.width == value_width),
            "the queries, keys and values are not whole heads");
  }

  void run(const Frame& frame) const override {
    const Pool pool = frame.pool(pool_, cache_.dtype, cache_.heads * cache_.head_page_size());
    auto& all_queries = reused_vector<Queries>();
    auto& tasks = reused_vector<Task>();
    const int64_t shared_floats = plan(frame, pool, all_queries, tasks);

    const int64_t query_floats = kTaskRows * cache_.layout.key_dim;
    const int64_t partial_floats = kTaskRows * partial_floats_;
    const int64_t page_floats = (cache_.format ? partition_pages_ * kPage : 2) * cache_.width();
    const int64_t thread_floats = query_floats + 2 * partial_floats + page_floats;
    thread_local Scratch scratch;
    float* const shared = scratch.take<float>(shared_floats + frame.threads * thread_floats);
    const auto workspace = [&](int thread) {
      float* const own = shared + shared_floats + thread * thread_floats;
      float* const partials = own + query_floats;
      return Workspace{own, partials, partials + partial_floats, partials + 2 * partial_floats};
    };

    if (writes_) write(frame, pool, workspace);
    parallel_for(frame.threads, std::ssize(tasks), [&](int64_t index, int thread) {
      const Task& task = tasks[size_t(index)];
      attend(frame, pool, all_queries[task.queries], task.partition, shared, workspace(thread));
    });
  }

 private:
  PositionRange span_of(const Run& run, int64_t token) const {
    const int64_t end = run.first_position + token + 1;
    return {std::max<int64_t>(end - window_, 0), end};
  }

  // Returns the pages that the tokens from `first` to `last` see.
  PositionRange pages_of(const Run& run, int64_t first, int64_t last) const {
    return {span_of(run, first).begin / kPage, ceil_div(span_of(run, last).end, kPage)};
  }

  // Checks the page table and lists the tasks. Returns the number of floats that tasks share.
  int64_t plan(const Frame& frame, const Pool& pool, std::vector<Queries>& all_queries,
               std::vector<Task>& tasks) const {
    // With few KV heads there are too few tasks for the threads. Then a decoded token's partitions
    // become tasks of their own, and if that is not enough, tasks take fewer query rows.
    const int64_t heads = std::ssize(frame.runs) * cache_.heads;
    const bool is_short_of_tasks = frame.threads > 1 && heads < 8 * frame.threads;
    int64_t shared_floats = 0;
    for (const Run& run : frame.runs) {
      const PositionRange seen = pages_of(run, 0, run.rows - 1);
      const int64_t* const pages = frame.entries(table_, run, pool, seen.begin, seen.end);
      const int64_t length = ceil_div(seen.end - seen.begin, partition_pages_);
      const bool splits = is_short_of_tasks && run.rows == 1 && length > 1;
      const int64_t rows = run.rows * group_;
      const int64_t wanted = ceil_div(2 * frame.threads, heads * (splits ? length : 1));
      const int64_t height =
          std::clamp(round_up(ceil_div(rows, wanted), kLeastRows), kLeastRows, kTaskRows);
      const int64_t pieces = ceil_div(rows, height);
      for (int64_t index = 0; index < cache_.heads * pieces; ++index) {
        const int64_t piece = index % pieces;
        const int64_t first = piece * rows / pieces, end = (piece + 1) * rows / pieces;
        const PositionRange own = pages_of(run, first / group_, (end - 1) / group_);
        const int64_t first_partition = own.begin / partition_pages_;
        const int64_t partitions = ceil_div(own.end, partition_pages_) - first_partition;
        for (int64_t i = 0; i < (splits ? partitions : 1); ++i)
          tasks.push_back({all_queries.size(), splits ? i : -1});
        all_queries.push_back({&run, pages, index / pieces, first, end - first, first_partition,
                               partitions, shared_floats, partitions});
        if (splits) shared_floats += partitions * (end - first) * partial_floats_;
      }
    }
    return shared_floats;
  }

  void write(const Frame& frame, const Pool& pool, FunctionRef<Workspace(int)> workspace) const {
    struct Place {
      int64_t page, slot;
    };
    auto& places = reused_vector<Place>();
    for (const Run& run : frame.runs) {
      const int64_t end = run.first_position + run.rows;
      const int64_t* const pages = frame.entries(table_, run, pool, 0, 0);  // `plan` checked them.
      for (int64_t at = run.first_position; at < end; ++at)
        places.push_back({pages[at / kPage], at % kPage});
    }
    const int threads = frame.threads_for(4 * frame.rows * cache_.heads * cache_.width());
    parallel_for(threads, cache_.heads * frame.rows, [&](int64_t index, int thread) {
      const int64_t head = index / frame.rows, row = index % frame.rows;
      const auto [page, slot] = places[size_t(row)];
      cache_.store(frame.table, frame.row(k_, row) + head * cache_.key_dim,
                   frame.row(v_, row) + head * cache_.value_dim, cache_.head_page(pool, page, head),
                   slot, workspace(thread).pages);
    });
  }

  void attend(const Frame& frame, const Pool& pool, Queries& queries, int64_t only, float* shared,
              const Workspace& memory) const {
    const Kernels& table = frame.table;
    const int64_t count = queries.count, padded = cache_.layout.key_dim;
    PositionRange spans[kTaskRows];
    int64_t rows[kTaskRows], heads[kTaskRows];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t token = (queries.first + i) / group_;
      spans[i] = span_of(*queries.run, token);
      rows[i] = queries.run->first_row + token;
      heads[i] = queries.head * group_ + (queries.first + i) % group_;
      float* const to = memory.queries + i * padded;
      table.scale(frame.row(q_, rows[i]) + heads[i] * cache_.key_dim, scale_, nullptr, Dtype::kNone,
                  cache_.key_dim, to);
      std::fill(to + cache_.key_dim, to + padded, 0.0f);
    }

    const auto shared_partials = [&](int64_t partition) {
      return shared + queries.shared_offset + partition * count * partial_floats_;
    };
    if (only >= 0) {
      // The thread that finishes last merges them all, which saves a parallel region.
      attend_partition(table, pool, queries, spans, only, memory, shared_partials(only));
      if (__atomic_sub_fetch(&queries.unfinished, 1, __ATOMIC_ACQ_REL) > 0) return;
    }

    // A sink is a first partial with a weight of 1 and no value.
    const int64_t tail = cache_.layout.value_dim;
    const bool has_sinks = sinks_.dtype != Dtype::kNone;
    std::fill_n(memory.merged, count * partial_floats_, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      float* const merged = memory.merged + i * partial_floats_;
      merged[tail] = has_sinks ? float_at(table, sinks_, heads[i]) : -INFINITY;
      merged[tail + 1] = has_sinks;
    }
    for (int64_t partition = 0; partition < queries.partitions; ++partition) {
      float* const partials = only >= 0 ? shared_partials(partition) : memory.partials;
      if (only < 0) attend_partition(table, pool, queries, spans, partition, memory, partials);
      for (int64_t at = 0; at < count * partial_floats_; at += partial_floats_)
        merge(table, partials + at, memory.merged + at);
    }
    for (int64_t i = 0; i < count; ++i) {
      const float* const merged = memory.merged + i * partial_floats_;
      table.scale(merged, 1 / merged[tail + 1], nullptr, Dtype::kNone, cache_.value_dim,
                  frame.row(out_, rows[i]) + heads[i] * cache_.value_dim);
    }
  }

  void attend_partition(const Kernels& table, const Pool& pool, const Queries& queries,
                        const PositionRange* spans, int64_t partition, const Workspace& memory,
                        float* partials) const {
    const int64_t origin = (queries.first_partition + partition) * partition_pages_;
    const int64_t first = spans[0].begin / kPage, last = (spans[queries.count - 1].end - 1) / kPage;
    const char* pages[2 * kPartitionPages];
    for (int64_t i = 0; i < 2 * kPartitionPages; ++i) {
      const int64_t page = queries.pages[std::clamp(origin + i, first, last)];
      pages[i] = cache_.head_page(pool, page, queries.head);
    }
    Partition task{memory.queries, spans,
                   queries.count,  {origin * kPage, (origin + partition_pages_) * kPage},
                   pages,          partition_pages_,
                   cache_.layout,  cache_.dtype,
                   partials};
    if (cache_.format) {
      const int64_t end = std::min(last + 1 - origin, partition_pages_);
      for (int64_t i = std::max<int64_t>(first - origin, 0); i < end; ++i) {
        float* const decoded = memory.pages + i * kPage * cache_.width();
        table.decode_page(cache_.layout, *cache_.format, pages[i], pages[i + 1], decoded);
        pages[i] = reinterpret_cast<const char*>(decoded);
      }
      task.dtype = Dtype::kFloat32, task.next_partition = 0;
    }
    table.attend_partition(task);
  }

  void merge(const Kernels& table, const float* partial, float* merged) const {
    const int64_t tail = cache_.layout.value_dim;
    if (partial[tail + 1] == 0) return;
    // As in the kernel, a weight under e^-50 is dropped.
    const float gap = std::abs(partial[tail] - merged[tail]);
    float old_factor = 1, new_factor = gap > 50 ? 0 : std::exp(-gap);
    if (partial[tail] > merged[tail]) {
      std::swap(old_factor, new_factor);
      merged[tail] = partial[tail];
    }
    table.add(merged, old_factor, partial, new_factor, tail, merged);
    merged[tail + 1] = merged[tail + 1] * old_factor + partial[tail + 1] * new_factor;
  }

  const KvCache cache_;
  const Value q_, out_;
  const bool writes_;  // False for a layer that shares an earlier layer's cache.
  const Value k_, v_;
  const int64_t pool_, table_, window_, group_, partition_pages_, partial_floats_;
  const float scale_;
  const Buffer sinks_;
};

}  // namespace

Bound bind_attention(Fields& fields) { return std::make_unique<PagedAttention>(fields); }

}  // namespace microscale
