#include "core/product.h"

#include <algorithm>

#include "core/bits.h"
#include "core/panels.h"

namespace microscale {
namespace {

// A band's chunks (128 KiB) and the sums of a task's panels (128 KiB) share L2.
constexpr int kBandRows = 128, kTilePanels = 16;
// A band of a few rows is streamed, and long streams are faster.
constexpr int kStreamRows = 4, kStreamPanels = 32;
constexpr int kMostColumns = kStreamPanels * kPanelRows;

constexpr int64_t kWaveBytes = 8 << 20;

// Starting the pool takes about as long as staging this many values, or multiplying this many.
constexpr int64_t kSerialValues = 1 << 12, kSerialProducts = 1 << 16;

// A task's width changes no sum, so it may follow the thread count.
int64_t panels_per_task(int64_t total_panels, int64_t panel_bytes, int64_t tallest, int threads) {
  // Short tasks even out the threads' speeds. But a stream waits for its first bytes, and tiles
  // read the activations again for each task.
  constexpr int64_t kStreamBytes = 256 << 10, kTasksPerThread = 16;
  const int64_t wanted =
      tallest <= kStreamRows
          ? std::min<int64_t>(kStreamBytes / std::max<int64_t>(panel_bytes, 1), kStreamPanels)
          : std::min<int64_t>(total_panels / (kTasksPerThread * threads), kTilePanels);
  return std::min(round_up(std::max<int64_t>(wanted, 1), kMostStreams),
                  ceil_div(total_panels, threads));
}

}  // namespace

void add_bands(std::vector<Band>& bands, int64_t matrix, int64_t first_row, int64_t rows) {
  for (int64_t count = ceil_div(rows, kBandRows); count > 0; --count) {
    const int64_t height = ceil_div(rows, count);
    bands.push_back({matrix, first_row, int(height)});
    first_row += height;
    rows -= height;
  }
}

void for_each_wave(std::span<const Band> bands, int64_t bytes_per_row,
                   FunctionRef<void(std::span<const Band>)> body) {
  const int64_t most_rows = kWaveBytes / std::max<int64_t>(bytes_per_row, 1);
  while (!bands.empty()) {
    size_t count = 1;
    int64_t rows = bands[0].rows;
    while (count < bands.size() && rows + bands[count].rows <= most_rows)
      rows += bands[count++].rows;
    body(bands.first(count));
    bands = bands.subspan(count);
  }
}

Product::Product(const Tensor& weights, bool ordinary, const Buffer& bias, const Format* source,
                 const Format* rounding, int threads)
    : table_(kernels()),
      weights_(weights),
      kernels_(ordinary ? &table_.products[weights.format - kFormats] : nullptr),
      bias_(bias),
      stager_(table_, kernels_, weights.columns, source, rounding),
      threads_(threads) {
  if (bias.dtype != Dtype::kNone) check_floats(bias, weights.total_rows(), "bias");
}

void Product::run(std::span<const Band> bands, FunctionRef<Row(int64_t, float*)> row,
                  const Buffer& out, int64_t first_out_row) const {
  if (weights_.rows == 0) return;
  int64_t staged_bytes = 0, tallest = 0;
  std::vector<std::pair<size_t, int>> places;  // each row's band, and its index there
  for (size_t b = 0; b < bands.size(); ++b) {
    staged_bytes += stager_.band_bytes(bands[b].rows);
    tallest = std::max<int64_t>(tallest, bands[b].rows);
    for (int i = 0; i < bands[b].rows; ++i) places.emplace_back(b, i);
  }
  const int64_t width =
      kPanelRows * panels_per_task(std::ssize(bands) * weights_.panels,
                                   kPanelRows * weights_.code_bytes, tallest, threads_);
  const int64_t sums_bytes = tallest * width * int64_t(sizeof(float));
  const int64_t thread_bytes = sums_bytes + stager_.workspace_bytes();

  thread_local Scratch staged_scratch, thread_scratch;
  uint8_t* memory = staged_scratch.take<uint8_t>(staged_bytes);
  uint8_t* const thread_memory = thread_scratch.take<uint8_t>(threads_ * thread_bytes);
  const auto workspace = [&](int thread) {
    return stager_.workspace(thread_memory + thread * thread_bytes + sums_bytes);
  };

  std::vector<Staged> staged;
  for (const Band& band : bands) {
    staged.push_back(stager_.arrange(band.rows, memory));
    memory += stager_.band_bytes(band.rows);
  }

  const int64_t rows = std::ssize(places), values = rows * weights_.columns;
  parallel_for(values > kSerialValues ? threads_ : 1, rows, [&](int64_t index, int thread) {
    const auto [b, i] = places[size_t(index)];
    const Row source = row(bands[b].first_row + i, workspace(thread).values);
    stager_.stage(source, i, bands[b].rows, staged[b], workspace(thread));
  });

  const int64_t band_tasks = ceil_div(weights_.rows, width);
  const int threads = double(values) * double(weights_.rows) > kSerialProducts ? threads_ : 1;
  parallel_for(threads, std::ssize(bands) * band_tasks, [&](int64_t index, int thread) {
    const auto b = size_t(index / band_tasks);
    const int64_t first = index % band_tasks * width;
    const Piece piece{bands[b], staged[b], first, bands[b].matrix * weights_.rows + first,
                      int(std::min(width, weights_.rows - first))};
    auto* sums = reinterpret_cast<float*>(thread_memory + thread * thread_bytes);
    if (kernels_) {
      multiply(piece, sums);
    } else {
      multiply_plainly(piece, sums, workspace(thread));
    }
    write_out(piece, sums, out, first_out_row);
  });
}

// A global scale's power of two goes in with the blocks' scales, so that the sums overflow only if
// the result does. The rest of it is applied once, at the end.
float Product::global_power(const Piece& piece, int column) const {
  return as_float(as_bits(weights_.global_scale(piece.first_weight_row + column)) & kInfinityBits);
}

void Product::multiply(const Piece& piece, float* sums) const {
  float powers[kMostColumns];
  if (weights_.format->scale == Scale::kE4M3) {
    for (int i = 0; i < round_up(piece.columns, kPanelRows); ++i) {
      powers[i] = global_power(piece, std::min(i, piece.columns - 1));
    }
  }

  const Staged& x = piece.staged;
  const int64_t panel = piece.band.matrix * weights_.panels + piece.first_column / kPanelRows;
  const Task task{
      .codes = weights_.panel_codes(panel),
      .scales = weights_.panel_scales(panel),
      .column_scales = powers,
      .panels = int(ceil_div(piece.columns, kPanelRows)),
      .depth = weights_.depth,
      .rows = piece.band.rows,
      .floats = x.floats,
      .integers = x.integers,
      .leftovers = x.leftovers,
      .leftover_count = x.leftover_count,
      .sums = sums,
  };
  (x.has_digits ? kernels_->digits : x.floats ? kernels_->floats : kernels_->integers)(task);
}

// For weights that are not ordinary: dequantizes a row at a time, and sums in float64.
void Product::multiply_plainly(const Piece& piece, float* sums, const Workspace& row) const {
  for (int column = 0; column < piece.columns; ++column) {
    const int64_t index = piece.first_weight_row + column;
    unpack_row(weights_, index, row.codes, row.scales);
    const Blocks blocks{weights_.format, weights_.depth / weights_.format->block, 1, 0,
                        weights_.global_scale(index)};
    table_.decode(blocks, row.codes, row.scales, row.values, Dtype::kFloat32);
    for (int r = 0; r < piece.band.rows; ++r) {
      double sum = 0;
      for (int64_t k = 0; k < weights_.columns; ++k) {
        const FloatChunk& x = piece.staged.floats[k / kChunk * piece.band.rows + r];
        sum += double(row.values[k]) * double(x.value[k % kChunk]);
      }
      sums[(column / kPanelRows * piece.band.rows + r) * kPanelRows + column % kPanelRows] =
          float(sum);
    }
  }
}

void Product::write_out(const Piece& piece, const float* sums, const Buffer& out,
                        int64_t first_out_row) const {
  const int64_t first = (piece.band.first_row - first_out_row) * weights_.rows + piece.first_column;
  Output output{nullptr, nullptr, piece.columns, element_at(out, first), weights_.rows, out.dtype};

  float factors[kMostColumns], bias[kMostColumns];
  if (kernels_ && weights_.global_scales) {
    for (int i = 0; i < piece.columns; ++i) {
      factors[i] = weights_.global_scale(piece.first_weight_row + i) / global_power(piece, i);
    }
    output.factors = factors;
  }
  if (bias_.dtype != Dtype::kNone) {
    table_.to_floats(element_at(bias_, piece.first_weight_row), bias_.dtype, piece.columns, bias);
    output.bias = bias;
  }
  table_.write_sums(sums, piece.band.rows, output);
}

}  // namespace microscale
