#include "core/gemm.h"

#include <algorithm>

#include "core/bits.h"

namespace microscale {
namespace {

// An output tile is at most 128 activation rows (a Band) by 16 panels of 16 weight rows, so that
// one K chunk of its activations (128 KiB) and its accumulators (128 KiB) fit in L2 together.
constexpr int kBandRows = 128, kTilePanels = 16;
// With at most kStreamRows activation rows, the GEMM is bound by reading weights from memory. Long
// sequential reads are faster, so a tile may then cover up to kStreamPanels panels of weights.
constexpr int kStreamRows = 4, kStreamPanels = 32;
constexpr int kMaxColumns = kStreamPanels * kPanelRows;

constexpr int64_t kWaveBytes = 8 << 20;

// Waking the thread pool takes about as long as staging or multiplying this many values.
constexpr int64_t kSerialValues = 1 << 12, kSerialMultiplies = 1 << 16;

// Returns a tile's width in panels. It may vary with `threads`: summation order is unaffected.
// tasks(width) counts the tiles of that width.
int64_t panels_per_task(int64_t total_panels, int64_t panel_bytes, int64_t tallest, int threads,
                        FunctionRef<int64_t(int64_t)> tasks) {
  // Small tiles balance the load between threads. But each tile waits for its first weights to
  // arrive, and reads the activations again.
  constexpr int64_t kStreamBytes = 256 << 10, kTasksPerThread = 16;
  const int64_t wanted =
      tallest <= kStreamRows
          ? std::min<int64_t>(kStreamBytes / std::max<int64_t>(panel_bytes, 1), kStreamPanels)
          : std::min<int64_t>(total_panels / (kTasksPerThread * threads), kTilePanels);
  // The tile is narrowed until the busiest thread has at most an eighth more than it must have.
  const int64_t least = ceil_div(total_panels, threads);
  const int64_t unit = tallest <= kStreamRows ? std::max(streaming.streams, 4) : 4;
  int64_t width = round_up(std::clamp<int64_t>(wanted, 1, least), unit);
  while (width > 1 && 8 * width * ceil_div(tasks(width), threads) > 9 * least)
    width -= width >= 2 * unit ? unit : 1;
  return width;
}

std::vector<Band> find_bands(int64_t rows, int64_t groups, const Buffer& ends,
                             const Buffer& counts) {
  std::vector<Band> bands;
  if (ends.dtype != Dtype::kNone) {
    int64_t group = 0, first = 0;
    for (const int64_t end : copy_indices(ends, groups, "offsets")) {
      require(end >= first && end <= rows, "offsets decrease or pass the last row");
      add_bands(bands, group++, first, end - first);
      first = end;
    }
  } else if (counts.dtype != Dtype::kNone) {
    int64_t group = 0;
    for (const int64_t count : copy_indices(counts, groups, "counts")) {
      require(count >= 0 && count <= rows / groups, "a count is negative or past the capacity");
      add_bands(bands, group, group * (rows / groups), count);
      ++group;
    }
  } else {
    require(groups == 1, "a stack of weights needs offsets or counts");
    add_bands(bands, 0, 0, rows);
  }
  return bands;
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
  const int64_t max_rows = kWaveBytes / std::max<int64_t>(bytes_per_row, 1);
  while (!bands.empty()) {
    size_t count = 1;
    int64_t rows = bands[0].rows;
    while (count < bands.size() && rows + bands[count].rows <= max_rows)
      rows += bands[count++].rows;
    body(bands.first(count));
    bands = bands.subspan(count);
  }
}

Layer::Layer(const TensorArgument& weights_argument, const Buffer& bias_buffer)
    : weights(weights_argument, Layout::kPanels), bias(bias_buffer) {
  if (bias.dtype != Dtype::kNone) check_floats(bias, weights.total_rows(), "bias");
}

Gemm::Gemm(const Tensor& weights, Source source, const Format* activation_format, int threads)
    : table_(kernels()),
      columns_(weights.columns),
      stager_(table_, weights, source, activation_format),
      kernels_(stager_.gemms()),
      threads_(threads) {}

void Gemm::run(std::span<const Band> bands, FunctionRef<Row(int64_t, float*)> row,
               std::span<const Target> targets, int64_t first_out_row, bool is_one_row) const {
  int64_t panels = 0, staged_bytes = 0, tallest = 0;
  for (const Target& target : targets) panels += target.layer->weights.panels;
  if (panels == 0 || bands.empty()) return;
  auto& places = reused_vector<std::pair<size_t, int>>();  // each row's band, and its index there
  const auto distinct = is_one_row ? bands.first(1) : bands;
  for (size_t b = 0; b < distinct.size(); ++b) {
    staged_bytes += stager_.band_bytes(bands[b].rows);
    tallest = std::max<int64_t>(tallest, bands[b].rows);
    for (int i = 0; i < bands[b].rows; ++i) places.emplace_back(b, i);
  }
  const int64_t panel_bytes = kPanelRows * targets[0].layer->weights.code_bytes;
  const auto tasks_of = [](const Target& target, int64_t tile_panels) {
    return ceil_div(target.layer->weights.panels, tile_panels);
  };
  const auto all_tasks = [&](int64_t tile_panels) {
    int64_t count = 0;
    for (const Target& target : targets) count += tasks_of(target, tile_panels);
    return count * std::ssize(bands);
  };
  const int64_t tile_panels =
      panels_per_task(std::ssize(bands) * panels, panel_bytes, tallest, threads_, all_tasks);
  const int64_t width = tile_panels * kPanelRows;
  const int64_t sums_bytes = round_up(tallest, kTileRows) * width * int64_t(sizeof(float));
  const int64_t thread_bytes = sums_bytes + stager_.workspace_bytes();

  thread_local Scratch staged_scratch, thread_scratch;
  uint8_t* memory = staged_scratch.take<uint8_t>(staged_bytes);
  uint8_t* const thread_memory = thread_scratch.take<uint8_t>(threads_ * thread_bytes);
  const auto workspace = [&](int thread) {
    return stager_.workspace(thread_memory + thread * thread_bytes + sums_bytes);
  };

  auto& staged = reused_vector<Staged>();
  for (const Band& band : distinct) {
    staged.push_back(stager_.arrange(band.rows, memory));
    memory += stager_.band_bytes(band.rows);
  }

  const int64_t rows = std::ssize(places), values = rows * columns_;
  const auto stage_places = [&] {
    const int threads = values > kSerialValues ? threads_ : 1;
    parallel_for(threads, std::ssize(places), [&](int64_t index, int thread) {
      const auto [b, i] = places[size_t(index)];
      const Row source = row(bands[b].first_row + i, workspace(thread).values);
      stager_.stage(source, i, bands[b].rows, staged[b], workspace(thread));
    });
  };
  stage_places();
  if (std::ranges::any_of(staged, &Staged::is_refused)) {
    std::erase_if(places, [&](const auto& place) { return !staged[place.first].is_refused; });
    for (size_t b = 0; b < staged.size(); ++b) {
      if (!staged[b].is_refused) continue;
      staged[b] =
          stager_.arrange(bands[b].rows, reinterpret_cast<uint8_t*>(staged[b].tiles), false);
    }
    stage_places();
  }

  const int64_t tasks = all_tasks(tile_panels), band_tasks = tasks / std::ssize(bands);
  const double multiplies =
      double(values * (is_one_row ? std::ssize(bands) : 1)) * double(panels * kPanelRows);
  const int threads = multiplies > kSerialMultiplies ? threads_ : 1;
  parallel_for(threads, tasks, [&](int64_t index, int thread) {
    const auto b = size_t(index / band_tasks);
    const Target* target = targets.data();
    for (index %= band_tasks; index >= tasks_of(*target, tile_panels); ++target)
      index -= tasks_of(*target, tile_panels);
    const Tensor& weights = target->layer->weights;
    const int64_t first = index * width, first_row = bands[b].matrix * weights.rows + first;
    const int columns = int(std::min(width, weights.rows - first));
    const Tile tile{weights, bands[b], staged[is_one_row ? 0 : b], first, first_row, columns};
    auto* sums = reinterpret_cast<float*>(thread_memory + thread * thread_bytes);
    if (kernels_) {
      run_kernel(tile, sums);
    } else {
      run_fallback(tile, sums, workspace(thread));
    }
    epilogue(tile, sums, *target, first_out_row);
  });
}

// Returns the power-of-two part of a column's global scale. Kernels apply it with the block scales,
// so that the accumulators overflow only if the result does. The epilogue applies the rest.
float Gemm::global_power(const Tile& tile, int column) {
  return as_float(as_bits(tile.weights.global_scale(tile.first_weight_row + column)) &
                  kInfinityBits);
}

void Gemm::run_kernel(const Tile& tile, float* sums) const {
  float powers[kMaxColumns];
  if (tile.weights.format->scale == Scale::kE4M3) {
    for (int i = 0; i < round_up(tile.columns, kPanelRows); ++i) {
      powers[i] = global_power(tile, std::min(i, tile.columns - 1));
    }
  }

  const Staged& x = tile.staged;
  const int64_t panel = tile.band.matrix * tile.weights.panels + tile.first_column / kPanelRows;
  const GemmTask task{
      .codes = tile.weights.panel_codes(panel),
      .scales = tile.weights.panel_scales(panel),
      .column_scales = powers,
      .panels = int(ceil_div(tile.columns, kPanelRows)),
      .depth = tile.weights.depth,
      .rows = tile.band.rows,
      .floats = x.floats,
      .integers = x.integers,
      .leftovers = x.leftovers,
      .leftover_count = x.leftover_count,
      .tiles = x.tiles,
      .terms = stager_.terms(),
      .sums = sums,
  };
  if (x.tiles) return kernels_->bf16(task);
  (x.has_digits ? kernels_->digits : x.floats ? kernels_->floats : kernels_->integers)(task);
}

// The slow path for weights with extreme values: dequantizes a row at a time, and sums in float64.
void Gemm::run_fallback(const Tile& tile, float* sums, const Workspace& row) const {
  for (int column = 0; column < tile.columns; ++column) {
    const int64_t index = tile.first_weight_row + column;
    unpack_row(tile.weights, index, row.codes, row.scales);
    const Blocks blocks{tile.weights.format, tile.weights.depth / tile.weights.format->block, 1, 0,
                        tile.weights.global_scale(index)};
    table_.decode(blocks, row.codes, row.scales, row.values, Dtype::kFloat32);
    for (int r = 0; r < tile.band.rows; ++r) {
      double sum = 0;
      for (int64_t k = 0; k < tile.weights.columns; ++k) {
        const FloatChunk& x = tile.staged.floats[k / kChunk * tile.band.rows + r];
        sum += double(row.values[k]) * double(x.value[k % kChunk]);
      }
      sums[(column / kPanelRows * tile.band.rows + r) * kPanelRows + column % kPanelRows] =
          float(sum);
    }
  }
}

void Gemm::epilogue(const Tile& tile, const float* sums, const Target& target,
                    int64_t first_out_row) const {
  const Buffer &out = target.out, &biases = target.layer->bias;
  const int64_t first =
      (tile.band.first_row - first_out_row) * tile.weights.rows + tile.first_column;
  Epilogue output{nullptr,           nullptr,  tile.columns, element_at(out, first),
                  tile.weights.rows, out.dtype};

  float factors[kMaxColumns], bias[kMaxColumns];
  if (kernels_ && tile.weights.global_scales) {
    for (int i = 0; i < tile.columns; ++i) {
      factors[i] = tile.weights.global_scale(tile.first_weight_row + i) / global_power(tile, i);
    }
    output.factors = factors;
  }
  if (biases.dtype != Dtype::kNone) {
    table_.to_floats(element_at(biases, tile.first_weight_row), biases.dtype, tile.columns, bias);
    output.bias = bias;
  }
  table_.gemm_epilogue(sums, tile.band.rows, tile.padded_rows(), output);
}

void matmul(const TensorArgument& x_argument, const std::string& activation_format,
            const TensorArgument& weights_argument, Buffer ends, Buffer counts, Buffer bias,
            Buffer out, int64_t threads) {
  const Activations x(x_argument);
  const Layer layer(weights_argument, bias);
  const Tensor& weights = layer.weights;
  require(x.columns == weights.columns, "x and the weights differ in their columns");
  check_floats(out, checked_size({x.rows, weights.rows}), "out");
  const Gemm gemm(weights, x.source(), find_activation_format(activation_format),
                  usable_threads(threads));
  if (out.size == 0) return;

  advise_huge_pages(out.data, out.size * size_of(out.dtype));
  const Gemm::Target targets[] = {{&layer, out}};
  for_each_wave(find_bands(x.rows, weights.matrices, ends, counts), gemm.staged_bytes_per_row(),
                [&](std::span<const Band> wave) {
                  gemm.run(wave, [&](int64_t row, float*) { return x.row(row); }, targets);
                });
}

}  // namespace microscale
