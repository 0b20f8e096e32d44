// What Python calls. Every function checks each buffer's dtype and size against the dimensions
// that it is given, and throws std::invalid_argument before touching any of them.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/formats.h"

namespace microscale {

// A contiguous array. Python's None has Dtype::kNone.
struct Buffer {
  void* data = nullptr;
  int64_t size = 0;  // in elements
  Dtype dtype = Dtype::kNone;
};

// Matrices, rows of each, and columns before padding.
using Dimensions = std::tuple<int64_t, int64_t, int64_t>;

// Format, dimensions, codes, scales, and NVFP4's global scales: one a matrix or one a row.
// As activations, a format of "" means that the codes are plain floats.
using TensorArgument = std::tuple<std::string, Dimensions, Buffer, Buffer, Buffer>;

// Activation, alpha and limit.
using GateArgument = std::tuple<std::string, double, double>;

// The variants that this processor can run, the fastest last.
std::vector<std::string> available_isas();
void select_isa(const std::string& name);

// Fills `out`. `x` is padded to whole blocks, and a global scale is given one place a matrix.
void quantize(Buffer x, const std::string& rule, const TensorArgument& out, int64_t threads);
// `out` is padded to whole blocks.
void dequantize(const TensorArgument& tensor, Buffer out, int64_t threads);

// Fills `panels` from `tensor`, and says whether the weights are ordinary (see panels.cpp).
bool pack_panels(const TensorArgument& tensor, const TensorArgument& panels, int64_t threads);
// Fills `out`, one matrix, with the given rows (counted through all the matrices), or with every
// row if `rows` is None. Each row gets its own scales, even in a format whose rows share them.
void unpack_panels(const TensorArgument& panels, Buffer rows, const TensorArgument& out,
                   int64_t threads);

// out[r] = x[r] * weights[g]^T + bias. Group g's rows end at ends[g]; or are the first counts[g]
// of an equal share of the rows; or, with both None, are all the rows. Other rows are untouched.
void multiply(const TensorArgument& x, const std::string& activation_format,
              const TensorArgument& weights, bool ordinary, Buffer ends, Buffer counts, Buffer bias,
              Buffer out, int64_t threads);

void moe(const TensorArgument& x, const std::string& activation_format,
         const TensorArgument& gate_up, bool gate_up_ordinary, Buffer gate_up_bias,
         const TensorArgument& down, bool down_ordinary, Buffer down_bias, const GateArgument& gate,
         int64_t top_k, Buffer expert_ids, Buffer expert_weights, Buffer out, int64_t threads);

// ---- A decoder's layer, as two blocks ---------------------------------------------------------

// The float32 hidden states, their rows, the factor on what a block adds, and activation_format.
using StreamArgument = std::tuple<Buffer, int64_t, double, std::string>;
// An RMS norm's weight, whose dtype is the model's, and its epsilon.
using NormArgument = std::tuple<Buffer, double>;
// Panels, whether they are ordinary, and a bias.
using MatrixArgument = std::tuple<TensorArgument, bool, Buffer>;

// A head's size, the scores' factor, a bound on queries, keys and values (or 0), and the window.
using HeadsArgument = std::tuple<int64_t, double, double, int64_t>;
// The norm; q, k, v and o; the norms of queries and of keys, whose weights may be None.
using AttentionArgument = std::tuple<NormArgument, MatrixArgument, MatrixArgument, MatrixArgument,
                                     MatrixArgument, NormArgument, NormArgument, HeadsArgument>;
// Keys and values (see core/kernels.h), how many sequences they have slots for, and positions.
using CacheArgument = std::tuple<Buffer, Buffer, int64_t, int64_t>;
// Each row's slot, its position, and its cosines and then sines: a head's size in all.
using TokensArgument = std::tuple<Buffer, Buffer, Buffer>;

// Each token sees those before it in its slot, which are in the cache or among these rows.
void attention_block(const StreamArgument& stream, const AttentionArgument& attention,
                     const CacheArgument& cache, const TokensArgument& tokens, int64_t threads);

// The norm; gate, up and down.
using MlpArgument =
    std::tuple<NormArgument, MatrixArgument, MatrixArgument, MatrixArgument, GateArgument>;
void mlp_block(const StreamArgument& stream, const MlpArgument& mlp, int64_t threads);

// The router's floats, top_k, and whether the chosen experts' shares add up to 1.
using RouterArgument = std::tuple<Buffer, int64_t, bool>;
// The norm; the router; gate_up and down.
using ExpertsArgument =
    std::tuple<NormArgument, RouterArgument, MatrixArgument, MatrixArgument, GateArgument>;
// `chosen` gets each row's experts.
void experts_block(const StreamArgument& stream, const ExpertsArgument& experts, Buffer chosen,
                   int64_t threads);

// The first half of that, for experts that are on other ranks: float32 inputs, ids and shares.
void route_block(const StreamArgument& stream, const NormArgument& norm,
                 const RouterArgument& router, Buffer normed, Buffer chosen, Buffer shares,
                 int64_t threads);

// Before the layers: float32 rows of a table in panels.
void embed(const TensorArgument& table, Buffer ids, Buffer out);
// After them.
void head_block(const StreamArgument& stream, const NormArgument& norm, const MatrixArgument& head,
                Buffer logits, int64_t threads);
// Likewise, for a head that is not packed and has no bias.
void plain_head_block(const StreamArgument& stream, const NormArgument& norm, Buffer head,
                      Buffer logits, int64_t threads);

// ---- Expert parallelism: the host's share of a dispatch ---------------------------------------

// Rank r has the experts from firsts[r] up to firsts[r + 1]. `order` gets the tokens that each rank
// needs, rank by rank, and has room for min(top_k, ranks) of each. `counts` gets how many they are.
void find_route(Buffer expert_ids, int64_t top_k, Buffer firsts, Buffer order, Buffer counts);

// Some of each row of a matrix of bytes: the matrix, its rows, and the first byte in a row.
using ColumnsArgument = std::tuple<Buffer, int64_t, int64_t>;

// Row i of `out` gets `bytes` bytes of row picks[i] of `source`.
void gather_rows(const ColumnsArgument& source, Buffer picks, const ColumnsArgument& out,
                 int64_t bytes, int64_t threads);

// Each row holds top_k int32 ids. Orders the choices that name one of the experts from `first` on,
// by expert and then by row. `picks` gets each such choice's row; `places`, every choice's place in
// that order or -1; `counts` and `ends`, each expert's.
void sort_choices(const ColumnsArgument& ids, int64_t top_k, int64_t first, Buffer picks,
                  Buffer places, Buffer counts, Buffer ends);

// Calls define(name, function) for each function that takes buffers.
template <class Define>
void for_each_function(Define define) {
  define("quantize", quantize);
  define("dequantize", dequantize);
  define("pack_panels", pack_panels);
  define("unpack_panels", unpack_panels);
  define("multiply", multiply);
  define("moe", moe);
  define("attention_block", attention_block);
  define("mlp_block", mlp_block);
  define("experts_block", experts_block);
  define("route_block", route_block);
  define("embed", embed);
  define("head_block", head_block);
  define("plain_head_block", plain_head_block);
  define("find_route", find_route);
  define("gather_rows", gather_rows);
  define("sort_choices", sort_choices);
}

}  // namespace microscale
