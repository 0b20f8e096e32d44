// How the kernels read weights from memory. No result depends on it.
#pragma once

#include <cstdint>

namespace microscale {

// Where a prefetch puts its line. kNonTemporal is L1, from which it is dropped, not kept in L2.
enum class Hint : uint8_t { kNonTemporal, kL2, kL1 };

inline constexpr int kMaxStreams = 8;

struct Streaming {
  Hint hint;
  int streams;      // A GEMM with few rows reads from this many places at once, a power of two.
  int ahead_bytes;  // Each stream prefetches this far ahead.
};

// It starts as this processor's row in the table of core/streaming.cpp.
extern Streaming streaming;

}  // namespace microscale
