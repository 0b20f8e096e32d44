// The two orders in which a task's weights are visited: streams for few rows, tiles for many.
#pragma once

#include "kernels/panel.h"

namespace microscale::MICROSCALE_ISA {

// The 16 sums of one panel and one of `rows` rows.
inline float* sums_of(const Task& task, int panel, int row, int rows) {
  return task.sums + (panel * rows + row) * kLanes;
}

inline void clear_sums(const Task& task, int rows) {
  std::memset(task.sums, 0, size_t(task.panels * rows) * sizeof(F32));
}

inline void add_to(float* sums, F32 v) { store(sums, load<float>(sums) + v); }

// With few rows the weights go from memory straight to the multiplier, and memory is the limit.
// One core can read several places at once faster than it reads one, so the task is cut into
// kStreams runs of panels, which take turns a span at a time.
inline constexpr int kStreamAheadBytes = 4096 / kStreams;

// Calls span(panel, k, stream, sums) for each span, and end_chunk(stream, sums) after each chunk.
template <int kFormat, class Span, class EndChunk>
inline void for_each_stream(const Task& task, int rows, Span span, EndChunk end_chunk) {
  using Weights = Panel<kFormat>;
  constexpr int kSpan = Weights::kSpan;
  constexpr int kAhead = round_up(kStreamAheadBytes / Weights::kBytesPerK, kSpan);
  const uint64_t depth = uint64_t(task.depth);
  const int run = (task.panels + kStreams - 1) / kStreams;

  clear_sums(task, rows);
  for (int first = 0; first < run; ++first) {
    Weights panels[kStreams];
    float* sums[kStreams];
    int streams = 0;
    for (int index = first; index < task.panels; index += run, ++streams) {
      panels[streams] = Weights(task, index);
      sums[streams] = sums_of(task, index, 0, rows);
    }
    for (uint64_t k = 0; k < depth;) {
      for (const uint64_t end = lesser(k + kChunk, depth); k < end; k += kSpan) {
#pragma GCC unroll 1
        for (int stream = 0; stream < streams; ++stream) {
          const Weights panel = panels[stream];
          panel.prefetch_span(k + kAhead);
          forget_memory();
          span(panel, k, stream, sums[stream]);
        }
      }
      for (int stream = 0; stream < streams; ++stream) end_chunk(stream, sums[stream]);
    }
  }
}

// Asks for a run of bytes a little at a time. In a burst the requests would outnumber the
// processor's slots for them, and stall it.
struct Lookahead {
  const uint8_t* base;
  uint64_t offset, step;

  void next() {
    prefetch(base, offset);
    offset += step;
  }
};

// With many rows each chunk of each panel is decoded once, into L1, by decode(panel, k) for each
// span. Then multiply(first chunk of x, count, sums, lookahead, rows) runs for each tile of rows,
// and calls on the lookahead kLooks times for a whole chunk.
template <int kFormat, int kTileRows, int kLooks, class Decode, class Multiply>
MICROSCALE_KERNEL void for_each_tile(const Task& task, Decode decode, Multiply multiply) {
  // Tiles of near-equal height, because a tile of one row has too little work to hide latency.
  const int tiles = (task.rows + kTileRows - 1) / kTileRows;
  const int least_rows = task.rows / tiles, taller_tiles = task.rows % tiles;
  const auto step = uint64_t(ceil_div(kChunk * Panel<kFormat>::kBytesPerK, tiles * kLooks));

  clear_sums(task, task.rows);
  for (uint64_t k = 0; k < uint64_t(task.depth); k += kChunk) {
    const uint64_t end = lesser(k + kChunk, uint64_t(task.depth));
    for (int index = 0; index < task.panels; ++index) {
      const bool wraps = index + 1 == task.panels;
      const Panel<kFormat> panel(task, index), next(task, wraps ? 0 : index + 1);
      Lookahead lookahead{next.codes(), (k + wraps * kChunk) * next.kBytesPerK, step};
      for (uint64_t at = k; at < end; at += panel.kSpan) {
        next.prefetch_scales(at + wraps * kChunk);
        decode(panel, at);
      }
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int rows = least_rows + (tile < taller_tiles);
        with_constant<kTileRows>(rows, [&](auto height) {
          multiply(int64_t(k / kChunk) * task.rows + row, int(end - k),
                   sums_of(task, index, row, task.rows), lookahead, height);
        });
        row += rows;
        lookahead.offset += kLooks * step;
      }
    }
  }
}

}  // namespace microscale::MICROSCALE_ISA
