// The runtime of the drivers: the selected kernels, the thread pool and scratch memory.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

#include "core/kernels.h"

namespace microscale {

const Kernels& kernels();

// A non-owning reference to a callable. Unlike std::function, it never allocates.
template <class Signature>
class FunctionRef;

template <class Result, class... Arguments>
class FunctionRef<Result(Arguments...)> {
 public:
  template <class Function>
  FunctionRef(const Function& function)
      : object_(&function), call_([](const void* object, Arguments... arguments) -> Result {
          return (*static_cast<const Function*>(object))(arguments...);
        }) {}

  Result operator()(Arguments... arguments) const { return call_(object_, arguments...); }

 private:
  const void* object_;
  Result (*call_)(const void*, Arguments...);
};

// Clamps a requested thread count to what this process can use.
int usable_threads(int64_t requested);

// Calls body(index, thread) for each index in [0, count). Each thread takes a run of consecutive
// indices, so that its reads are sequential, and then steals work from the others. Subnormals are
// kept in `body` whatever torch.set_flush_denormal says. `body` must not throw.
void parallel_for(int threads, int64_t count, FunctionRef<void(int64_t, int)> body);

// Interleaves the pages of new weights over the NUMA nodes that the threads are on. Any thread may
// read any expert, so this gives every token the bandwidth of all nodes.
void spread_over_nodes(void* data, int64_t bytes, int threads);

// Requests huge pages for a large buffer that is about to be written for the first time. Faulting
// in small pages takes longer than quantizing or dequantizing does.
void advise_huge_pages(void* data, int64_t bytes);

// Uninitialized memory that only grows. A thread_local Scratch avoids page faults on later calls.
class Scratch {
 public:
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(size_t(count) * sizeof(T)));
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  void* take_bytes(size_t bytes);

  std::unique_ptr<void, Free> memory_;
  size_t capacity_ = 0;
};

// Returns an empty vector that keeps its capacity between calls. Each thread has one for each T, so
// a caller must be done with it before calling anything that asks for the same T.
template <class T>
std::vector<T>& reused_vector() {
  thread_local std::vector<T> items;
  items.clear();
  return items;
}

}  // namespace microscale
