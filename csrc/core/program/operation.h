// What a primitive's driver works with. backends/primitives.py says what each primitive computes.
//
// A `bind_` function reads and checks an operation's fields once, and returns an Operation. Running
// that looks up no name, and allocates only when a thread's scratch memory has to grow.
#pragma once

#include <span>
#include <string_view>

#include "core/runtime.h"
#include "core/tensor.h"

namespace microscale {

// Float32 [rows, width], with a row for each token.
struct Value {
  int64_t number, width;
};

// Consecutive rows that hold consecutive positions of one sequence.
struct Run {
  int64_t first_row, rows, first_position, sequence;
};

// The entries of one pool, which are pages or slots.
struct Pool {
  char* data;
  int64_t entries, entry_bytes;
};

// One run of a program. Its indices are copies, which another Python thread cannot change.
struct Frame {
  float* row(Value value, int64_t index = 0) const {
    return values[value.number] + index * value.width;
  }

  // Returns 1 for a job on so few values that one thread finishes before the others could wake.
  int threads_for(int64_t count) const { return count > (1 << 15) ? threads : 1; }

  // Checks the pool `index`, whose entries have `entry_size` elements.
  Pool pool(int64_t index, Dtype dtype, int64_t entry_size) const;
  // Returns the run's row of a table, after checking that the given columns name entries of `pool`.
  const int64_t* entries(int64_t table_index, const Run& run, const Pool& pool,
                         int64_t first_column, int64_t end_column) const;

  const Kernels& table;
  int threads;
  int64_t rows;
  float* const* values;
  std::span<const int64_t> token_ids;
  std::span<const Run> runs;
  std::span<const PageTable> tables;
  std::span<const Buffer> pools;
};

class Operation {
 public:
  virtual ~Operation() = default;
  virtual void run(const Frame& frame) const = 0;
  // Takes over the work of a later operation that has the same single input, if that is cheaper.
  virtual bool absorb(const Operation&) { return false; }
};

using Bound = std::unique_ptr<Operation>;

template <class Function>
Bound make_operation(Function function) {
  struct Wrapper : Operation {
    explicit Wrapper(Function given) : function(std::move(given)) {}
    void run(const Frame& frame) const override { function(frame); }
    Function function;
  };
  return std::make_unique<Wrapper>(std::move(function));
}

// Reads a record's fields by name, and notes which values the operation reads.
class Fields {
 public:
  // `widths` has an entry for each value that exists before this operation.
  Fields(const Record& record, std::span<const int64_t> widths);

  bool has(std::string_view name) const;
  double number(std::string_view name) { return find(name).number; }
  float real(std::string_view name) { return float(number(name)); }
  bool flag(std::string_view name) { return number(name) != 0; }
  int64_t integer(std::string_view name, int64_t least = 1);
  std::string text(std::string_view name) { return has(name) ? find(name).text : ""; }
  Dtype dtype(std::string_view name);
  GateFormula gate();
  const TensorArgument& tensor(std::string_view name) { return find(name).tensor; }
  // Returns a tensor's elements, or None.
  Buffer buffer(std::string_view name) { return has(name) ? tensor(name).codes : Buffer{}; }
  // Returns None, or `size` floats of any dtype.
  Buffer floats(const char* name, int64_t size);

  Value value(std::string_view name);
  // Reads a value of the result's width, whose memory the result may take if nothing reads it
  // later.
  Value overwritable(std::string_view name);

  // Throws if a field was not read, so that a new field of the schema is never ignored.
  void check_all_read() const;

  const Value result;
  std::vector<int64_t> inputs, overwritables;

 private:
  const Field& find(std::string_view name);

  const Record& record_;
  const std::span<const int64_t> widths_;
  std::vector<bool> is_read_;
};

// Returns element `index` of a tensor of floats.
inline float float_at(const Kernels& table, const Buffer& buffer, int64_t index) {
  float value;
  table.to_floats(element_at(buffer, index), buffer.dtype, 1, &value);
  return value;
}

// rowwise.cpp
Bound bind_rms_norm(Fields&), bind_columns(Fields&), bind_join(Fields&), bind_add(Fields&),
    bind_scale(Fields&), bind_clamp(Fields&), bind_activate(Fields&), bind_sigmoid_gate(Fields&),
    bind_rope(Fields&);
// projections.cpp
Bound bind_embed(Fields&), bind_linear(Fields&), bind_moe(Fields&);
// route.cpp, attention.cpp and recurrent.cpp
Bound bind_route(Fields&), bind_attention(Fields&), bind_causal_conv(Fields&),
    bind_gated_delta(Fields&);

}  // namespace microscale
