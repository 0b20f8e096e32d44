// The functions that Python calls. Each checks its buffers' dtypes and sizes before it uses them,
// and throws std::invalid_argument on a mismatch.
//
// Python passes each struct as a NamedTuple with the same name and fields. Those are in
// backends/interface.py, backends/cpu/native.py and numerics/gates.py.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/formats.h"

namespace microscale {

// A contiguous array. Python's None has Dtype::kNone.
struct Buffer {
  void* data = nullptr;
  int64_t size = 0;  // in elements
  Dtype dtype = Dtype::kNone;
};

// A stack of matrices. A float tensor has the format "" and its values in `codes`.
struct TensorArgument {
  std::string format;
  int64_t matrices, rows, columns;  // `columns` excludes padding.
  Buffer codes, scales;
  Buffer global_scale;  // NVFP4 has one for each matrix or for each row.
  int64_t range;        // For prepared weights: what pack_panels returned.
};

// numerics/gates.py gives the formula.
struct GateFormula {
  std::string activation;
  bool is_gated;
  double alpha, gate_limit, activation_limit, up_limit, up_offset;
};

struct Experts {
  TensorArgument gate_up, down;
  Buffer gate_up_bias, down_bias;
  GateFormula gate;
};

// Lists the instruction sets that this build and processor support, the fastest last.
std::vector<std::string> available_isas();
void select_isa(const std::string& name);

// These read and set the fields of core/streaming.h, for benchmarks and tests.
std::vector<int64_t> current_streaming();
void set_streaming(int64_t hint, int64_t streams, int64_t ahead_bytes);

// Each row is one loop over tasks: the threads that it would use, and then each task's seconds.
using Census = std::vector<std::vector<double>>;
// Returns the loops since the last call. While a census continues, this thread runs all of its
// loops' tasks by itself, which shows on any machine how the work would be cut for many threads.
Census take_census(bool continues);

// Quantizes `x`, whose rows are padded to whole blocks. NVFP4 gets one global scale per matrix.
void quantize(Buffer x, const std::string& rule, const TensorArgument& out, int64_t threads);
// Dequantizes `tensor` into `out`, whose rows are padded to whole blocks.
void dequantize(const TensorArgument& tensor, Buffer out, int64_t threads);

// Repacks `tensor` for the GEMM kernels. Returns the Range of its values (see tensor.h).
int64_t pack_panels(const TensorArgument& tensor, const TensorArgument& panels, int64_t threads);
// Unpacks the given `rows` of the flattened stack of prepared weights (all rows if None) into the
// one matrix `out`. Each row gets its own scales, even in a format whose rows share them.
void unpack_panels(const TensorArgument& panels, Buffer rows, const TensorArgument& out,
                   int64_t threads);

// Computes out[r] = x[r] * weights[g]^T + bias for each row r of each group g. In a grouped GEMM,
// group g ends at row ends[g]. In a masked GEMM, it is the first counts[g] rows of an equal slice
// of x. With both None, all rows form one group. Rows outside every group are left untouched.
void matmul(const TensorArgument& x, const std::string& activation_format,
            const TensorArgument& weights, Buffer ends, Buffer counts, Buffer bias, Buffer out,
            int64_t threads);

void moe(const TensorArgument& x, const std::string& activation_format, const Experts& experts,
         int64_t top_k, Buffer expert_ids, Buffer expert_weights, Buffer out, int64_t threads);

// ---- Programs: lists of the operations that backends/primitives.py defines --------------------

// A field of an operation uses one of these three members. Fields that are None are left out.
struct Field {
  std::string name;
  double number;  // A number, a bool, or the number of a value.
  std::string text;
  TensorArgument tensor;
};

struct Record {
  std::string kind;
  int64_t width;  // of the value that it makes
  std::vector<Field> fields;
};

// Values are numbered from 0: first the inputs, and then the result of each record.
struct ProgramSource {
  std::vector<int64_t> input_widths;
  std::vector<Record> records;
  std::vector<int64_t> outputs;
};

struct PageTable {
  Buffer entries;
  int64_t columns;
};

// Only a program with an Embed needs `token_ids`, and only one with pools needs the next four.
struct ProgramCall {
  int64_t rows;
  std::vector<Buffer> inputs, outputs;
  Buffer token_ids, positions, sequences;
  std::vector<PageTable> tables;
  std::vector<Buffer> pools;
};

// A checked program, which points into the source's tensors. Threads may run it at the same time.
class Program {
 public:
  explicit Program(const ProgramSource& source);
  ~Program();

  void run(const ProgramCall& call, int64_t threads) const;

 private:
  class Plan;
  std::unique_ptr<const Plan> plan_;
};

// ---- The steps around an expert-parallel all-to-all: see Backend in backends/interface.py -----

// A view of a row-major matrix of bytes that starts at column `first`.
struct ByteColumns {
  Buffer matrix;
  int64_t rows, first;
};

// Lists each rank's tokens in `order`, sized tokens * min(top_k, ranks), and fills their `counts`.
void find_route(Buffer expert_ids, int64_t top_k, Buffer first_experts, Buffer order,
                Buffer counts);
// Copies `bytes` bytes from row source_rows[i] of `source` to row i of `out`.
void gather_rows(const ByteColumns& source, Buffer source_rows, const ByteColumns& out,
                 int64_t bytes, int64_t threads);
// Sorts the top_k int32 expert ids in all rows of `ids` by expert. Local experts start at `first`.
void sort_choices(const ByteColumns& ids, int64_t top_k, int64_t first, Buffer source_rows,
                  Buffer positions, Buffer counts, Buffer ends);

// Calls define(name, function) for each function that takes buffers.
template <class Define>
void for_each_function(Define define) {
  define("quantize", quantize);
  define("dequantize", dequantize);
  define("pack_panels", pack_panels);
  define("unpack_panels", unpack_panels);
  define("matmul", matmul);
  define("moe", moe);
  define("find_route", find_route);
  define("gather_rows", gather_rows);
  define("sort_choices", sort_choices);
}

}  // namespace microscale
