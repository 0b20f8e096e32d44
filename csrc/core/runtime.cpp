#include "core/runtime.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace microscale {
namespace {

constexpr int kMaxThreads = 256;

// A forked child inherits OpenMP's pool state but no threads, so a parallel region would hang.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Disables flush-to-zero for a scope. The mode is per thread, so leaving it on would zero the
// smallest scales and make results depend on which thread took which task.
class KeepSubnormals {
 public:
  KeepSubnormals() : saved_(get()) {
    if (saved_ & kFlushBits) set(saved_ & ~kFlushBits);
  }
  ~KeepSubnormals() {
    if (saved_ & kFlushBits) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t get() { return __builtin_ia32_stmxcsr(); }
  static void set(uint64_t mode) { __builtin_ia32_ldmxcsr(uint32_t(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlushBits = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  const uint64_t saved_;
};

}  // namespace

int usable_threads(int64_t requested) {
  return forked ? 1 : int(std::clamp<int64_t>(requested, 1, kMaxThreads));
}

void parallel_for([[maybe_unused]] int threads, int64_t count,
                  FunctionRef<void(int64_t, int)> body) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    struct alignas(64) Range {
      int64_t next, end;
    } ranges[kMaxThreads];
    for (int i = 0; i < threads; ++i) ranges[i] = {count * i / threads, count * (i + 1) / threads};

#pragma omp parallel num_threads(threads)
    {
      const KeepSubnormals mode;
      const int thread = omp_get_thread_num();
      for (int i = 0; i < threads; ++i) {
        Range& range = ranges[(thread + i) % threads];
        while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end) {
          const int64_t index = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
          if (index < range.end) body(index, thread);
        }
      }
    }
    return;
  }
#endif
  const KeepSubnormals mode;
  for (int64_t index = 0; index < count; ++index) body(index, 0);
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const auto address = int64_t(reinterpret_cast<uintptr_t>(data));
  const int64_t first = round_up(address, kHugePage),
                end = (address + bytes) / kHugePage * kHugePage;
  if (first < end)
    madvise(static_cast<char*>(data) + (first - address), size_t(end - first), MADV_HUGEPAGE);
#endif
}

void* Scratch::take_bytes(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  memory_.reset();  // An exact fit on each call lets the sanitizer see any overrun.
#endif
  if (!memory_ || bytes > capacity_) {
    memory_.reset();
    void* memory = nullptr;
    if (posix_memalign(&memory, 64, std::max<size_t>(bytes, 1)) != 0) throw std::bad_alloc();
    memory_.reset(memory);
    capacity_ = bytes;
    advise_huge_pages(memory, int64_t(bytes));
  }
  return memory_.get();
}

}  // namespace microscale
