// Binds a list of records to operations, gives each value its memory, and runs the list.
#include <map>

#include "core/program/operation.h"

namespace microscale {
namespace {

Bound bind(const std::string& kind, Fields& fields) {
  constexpr std::pair<std::string_view, Bound (*)(Fields&)> kKinds[] = {
      {"Embed", bind_embed},
      {"RmsNorm", bind_rms_norm},
      {"Linear", bind_linear},
      {"Columns", bind_columns},
      {"Join", bind_join},
      {"Add", bind_add},
      {"Scale", bind_scale},
      {"Clamp", bind_clamp},
      {"Activate", bind_activate},
      {"SigmoidGate", bind_sigmoid_gate},
      {"Rope", bind_rope},
      {"Route", bind_route},
      {"Moe", bind_moe},
      {"Attention", bind_attention},
      {"CausalConv", bind_causal_conv},
      {"GatedDelta", bind_gated_delta},
  };
  try {
    for (const auto& [name, binder] : kKinds) {
      if (name != kind) continue;
      Bound operation = binder(fields);
      fields.check_all_read();
      return operation;
    }
    throw std::invalid_argument("there is no such operation");
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(kind + ": " + error.what());
  }
}

// Hands out the lowest free range. Sizes are in floats per row, so one plan fits any row count.
class Arena {
 public:
  int64_t take(int64_t width) {
    width = round_up(width, 16);  // Every value starts on a cache line.
    int64_t first = 0;
    for (const auto& [begin, end] : taken_) {
      if (first + width <= begin) break;
      first = end;
    }
    taken_[first] = first + width;
    size = std::max(size, first + width);
    return first;
  }

  void release(int64_t first) { taken_.erase(first); }

  int64_t size = 0;

 private:
  std::map<int64_t, int64_t> taken_;
};

std::span<const int64_t> copy_to(int64_t*& to, const Buffer& from, int64_t size, const char* name) {
  if (from.dtype == Dtype::kNone) return {};
  check_buffer(from, Dtype::kInt64, size, name);
  const int64_t* const first = to;
  to = std::copy_n(static_cast<const int64_t*>(from.data), size, to);
  return {first, size_t(size)};
}

std::span<const Run> find_runs(std::span<const int64_t> positions,
                               std::span<const int64_t> sequences) {
  require(positions.size() == sequences.size(), "positions and sequences go together");
  auto& runs = reused_vector<Run>();
  for (size_t i = 0; i < positions.size(); ++i) {
    require(positions[i] >= 0 && positions[i] < INT32_MAX && sequences[i] >= 0,
            "a position or a sequence is out of range");
    if (i == 0 || sequences[i] != sequences[i - 1]) {
      runs.push_back({int64_t(i), 0, positions[i], sequences[i]});
    }
    Run& run = runs.back();
    require(positions[i] == run.first_position + run.rows++, "positions are not consecutive");
  }
  return runs;
}

}  // namespace

class Program::Plan {
 public:
  explicit Plan(const ProgramSource& source)
      : inputs_(std::ssize(source.input_widths)), outputs_(source.outputs) {
    for (const int64_t width : source.input_widths) add_value(width);
    for (const Record& record : source.records) add_operation(record);
    place_values();
  }

  void run(const ProgramCall& call, int threads) const {
    const int64_t rows = call.rows;
    require(std::ssize(call.inputs) == inputs_ && call.outputs.size() == outputs_.size(),
            "the program has other inputs or outputs");
    thread_local Scratch arena_scratch, index_scratch;
    auto& values = reused_vector<float*>();
    values.resize(widths_.size());
    const auto use = [&](const Buffer& buffer, int64_t value, const char* name) {
      check_buffer(buffer, Dtype::kFloat32, checked_size({rows, widths_[value]}), name);
      values[value] = static_cast<float*>(buffer.data);
    };
    for (int64_t i = 0; i < inputs_; ++i) use(call.inputs[i], i, "an input");
    for (size_t i = 0; i < outputs_.size(); ++i) use(call.outputs[i], outputs_[i], "an output");
    if (rows == 0) return;
    float* const arena = arena_scratch.take<float>(checked_size({rows, arena_width_}));
    for (size_t value = 0; value < values.size(); ++value) {
      const int64_t home = homes_[value];
      values[value] = offsets_[home] < 0 ? values[home] : arena + offsets_[home] * rows;
    }

    int64_t count = call.token_ids.size + call.positions.size + call.sequences.size;
    for (const PageTable& table : call.tables) count += table.entries.size;
    int64_t* copies = index_scratch.take<int64_t>(count);
    const auto token_ids = copy_to(copies, call.token_ids, rows, "token_ids");
    const auto positions = copy_to(copies, call.positions, rows, "positions");
    const auto runs = find_runs(positions, copy_to(copies, call.sequences, rows, "sequences"));
    auto& tables = reused_vector<PageTable>();
    for (const auto& [entries, columns] : call.tables) {
      tables.push_back({{copies, entries.size, Dtype::kInt64}, columns});
      copy_to(copies, entries, entries.size, "a page table");
    }

    const Frame frame{kernels(), threads, rows, values.data(), token_ids, runs, tables, call.pools};
    for (const Node& node : nodes_) node.operation->run(frame);
  }

 private:
  struct Node {
    Bound operation;
    std::vector<int64_t> inputs, overwritables, results;
  };

  void add_value(int64_t width) {
    require(width > 0 && width <= INT32_MAX, "a value's width is out of range");
    widths_.push_back(width);
    readers_.emplace_back();
  }

  void add_operation(const Record& record) {
    const size_t known = widths_.size();
    add_value(record.width);
    Fields fields(record, std::span(widths_).first(known));
    Bound operation = bind(record.kind, fields);
    if (fields.inputs.size() == 1) {
      for (const size_t earlier : readers_[fields.inputs[0]]) {
        if (!nodes_[earlier].operation->absorb(*operation)) continue;
        return nodes_[earlier].results.push_back(fields.result.number);
      }
    }
    for (const int64_t input : fields.inputs) readers_[input].push_back(nodes_.size());
    nodes_.push_back(
        {std::move(operation), fields.inputs, fields.overwritables, {fields.result.number}});
  }

  // A chain of operations that work in place shares the memory of its last value, its "home". That
  // is the caller's tensor for an output, and otherwise a range of the arena.
  void place_values() {
    const int64_t count = std::ssize(widths_);
    std::vector<bool> is_callers(widths_.size());
    std::fill_n(is_callers.begin(), inputs_, true);
    for (const int64_t output : outputs_) {
      require(output >= 0 && output < count && !is_callers[output], "an output is not a new value");
      is_callers[output] = true;
    }
    for (int64_t value = 0; value < count; ++value) homes_.push_back(value);
    for (size_t index = nodes_.size(); index-- > 0;) {
      for (const int64_t input : nodes_[index].overwritables) {
        if (is_callers[input] || readers_[input].back() != index) continue;
        homes_[input] = homes_[nodes_[index].results[0]];
        break;
      }
    }

    Arena arena;
    offsets_.assign(widths_.size(), -1);
    for (size_t index = 0; index < nodes_.size(); ++index) {
      const Node& node = nodes_[index];
      for (const int64_t result : node.results) {
        const int64_t home = homes_[result];
        if (!is_callers[home] && offsets_[home] < 0) offsets_[home] = arena.take(widths_[home]);
      }
      for (const auto* touched : {&node.inputs, &node.results}) {
        for (const int64_t value : *touched) {
          const bool dies = readers_[value].empty() || readers_[value].back() == index;
          if (dies && homes_[value] == value) arena.release(offsets_[value]);
        }
      }
    }
    arena_width_ = arena.size;
  }

  const int64_t inputs_;
  const std::vector<int64_t> outputs_;
  std::vector<Node> nodes_;
  // These four are indexed by value. An offset is -1 for a value with no arena range of its own.
  std::vector<std::vector<size_t>> readers_;
  std::vector<int64_t> widths_, homes_, offsets_;
  int64_t arena_width_ = 0;
};

Program::Program(const ProgramSource& source) : plan_(std::make_unique<Plan>(source)) {}
Program::~Program() = default;

void Program::run(const ProgramCall& call, int64_t threads) const {
  plan_->run(call, usable_threads(threads));
}

}  // namespace microscale
