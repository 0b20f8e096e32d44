#include "core/streaming.h"

#include "core/tensor.h"

namespace microscale {
namespace {

// benchmarks/streaming.py times the choices on a new processor.
Streaming for_this_processor() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Zen 5, the first of AMD's with this instruction, is up to three quarters faster with one stream
  // than with two, and minds neither the hint nor the distance.
  if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect"))
    return {Hint::kNonTemporal, 1, 2048};
  // Zen 3 is a fifth faster with four streams than with one, and Zen 4 is faster with two.
  if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f"))
    return {Hint::kNonTemporal, 2, 2048};
  if (__builtin_cpu_is("amd")) return {Hint::kNonTemporal, 4, 1024};
  // Sapphire Rapids hardly minds the hint, and is a sixth faster with eight streams than with two.
  if (__builtin_cpu_is("intel") && __builtin_cpu_supports("avx512bf16"))
    return {Hint::kL2, 8, 1024};
  // On Skylake servers a non-temporal prefetch costs a factor of two to three.
  if (__builtin_cpu_is("intel")) return {Hint::kL2, 4, 1024};
#endif
  return {Hint::kL1, 4, 1024};
}

}  // namespace

Streaming streaming = for_this_processor();

std::vector<int64_t> current_streaming() {
  return {int64_t(streaming.hint), streaming.streams, streaming.ahead_bytes};
}

void set_streaming(int64_t hint, int64_t streams, int64_t ahead_bytes) {
  require(hint >= 0 && hint <= int64_t(Hint::kL1) && streams <= kMaxStreams && streams > 0 &&
              (streams & (streams - 1)) == 0 && ahead_bytes >= 0 && ahead_bytes <= 1 << 20,
          "the hint, the streams or the distance is out of range");
  streaming = {Hint(hint), int(streams), int(ahead_bytes)};
}

}  // namespace microscale
