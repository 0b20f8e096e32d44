#include "core/runtime.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <new>
#include <utility>

#include "core/api.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#ifdef _OPENMP
#include <omp.h>
#endif

namespace microscale {
namespace {

constexpr int kMaxThreads = 256;
[[maybe_unused]] constexpr int64_t kHugePage = 2 << 20;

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

thread_local bool is_counting = false;
thread_local Census census;

void count_region(int threads, int64_t count, FunctionRef<void(int64_t, int)> body) {
  using Clock = std::chrono::steady_clock;
  const KeepSubnormals mode;
  std::vector<double> region = {double(count > 1 ? threads : 1)};
  for (int64_t index = 0; index < count; ++index) {
    const auto start = Clock::now();
    body(index, 0);
    region.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  census.push_back(std::move(region));
}

}  // namespace

Census take_census(bool continues) {
  is_counting = continues;
  return std::exchange(census, {});
}

int usable_threads(int64_t requested) {
  return forked ? 1 : int(std::clamp<int64_t>(requested, 1, kMaxThreads));
}

void parallel_for(int threads, int64_t count, FunctionRef<void(int64_t, int)> body) {
  if (is_counting) return count_region(threads, count, body);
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

void spread_over_nodes([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes,
                       [[maybe_unused]] int threads) {
#if defined(__linux__) && defined(_OPENMP)
  constexpr int kDefaultPolicy = 0, kInterleave = 3;
  int policy = -1;
  if (threads == 1 || bytes < kHugePage || uintptr_t(data) % kHugePage != 0) return;
  // A policy that the user has set, as with numactl, stays in force.
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) || policy != kDefaultPolicy)
    return;
  uint64_t nodes = 0;
#pragma omp parallel num_threads(threads) reduction(| : nodes)
  {
    unsigned cpu, node;
    if (syscall(SYS_getcpu, &cpu, &node, nullptr) == 0 && node < 64) nodes |= uint64_t{1} << node;
  }
  // The kernel reads one bit fewer than it is told.
  if (std::popcount(nodes) > 1) syscall(SYS_mbind, data, bytes, kInterleave, &nodes, 65, 0);
#endif
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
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
