// The 64-byte vector that kernels are written in: one, two or four registers, by instruction set.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "core/streaming.h"
#include MICROSCALE_ISA_HEADER

// Marks a kernel whose helpers must all be inlined for its vectors to stay in registers. Portable,
// emulated and sanitized vectors expand to so much code that this would take the compiler minutes.
#if defined(MICROSCALE_REGISTER_CONSTRAINT) && !defined(__SANITIZE_ADDRESS__)
#define MICROSCALE_KERNEL __attribute__((flatten, noinline))
#else
#define MICROSCALE_KERNEL __attribute__((noinline))
#endif

namespace microscale::MICROSCALE_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kParts = kLanes / kRegisterLanes;

// Calls body(0), ..., body(kCount - 1), each index a compile-time constant.
template <int kCount, class Body>
inline void unroll(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Calls body(count) with `count`, from 1 to kMax, as a compile-time constant.
template <int kMax, class Body>
inline void with_constant(int count, Body body) {
  unroll<kMax>([&](auto i) {
    if (count == i + 1) body(std::integral_constant<int, i + 1>{});
  });
}

template <class T>
inline T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
inline T greater(T a, T b) {
  return b > a ? b : a;
}

template <class T>
struct Vec {
  Reg<T> part[kParts];
};

using F32 = Vec<float>;
using I32 = Vec<int32_t>;
using U32 = Vec<uint32_t>;
using U16 = Vec<uint16_t>;
using U8 = Vec<uint8_t>;

// Returns the vector whose register i is make(i).
template <class T, class Make>
inline Vec<T> from_parts(Make make) {
  Vec<T> result;
  unroll<kParts>([&](auto i) { result.part[i] = Reg<T>(make(i)); });
  return result;
}

template <class T>
inline Vec<T> splat(T value) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return from_parts<T>([&](int) { return Reg<T>{(void(kIndex), value)...}; });
  }(std::make_index_sequence<kRegisterBytes / sizeof(T)>{});
}

template <class T>
inline Vec<T> load(const void* from) {
  return from_parts<T>(
      [&](int i) { return read<Reg<T>>(static_cast<const char*>(from) + i * kRegisterBytes); });
}

template <class T>
inline void store(void* to, Vec<T> v) {
  unroll<kParts>([&](int i) { write(static_cast<char*>(to) + i * kRegisterBytes, v.part[i]); });
}

// Reinterprets the bits as another type.
template <class To, class From>
inline Vec<To> view(Vec<From> v) {
  return from_parts<To>([&](int i) { return v.part[i]; });
}

// Converts each lane to another 32-bit type. Floats are truncated toward zero.
template <class To, class From>
inline Vec<To> convert(Vec<From> v) {
  return from_parts<To>([&](int i) { return __builtin_convertvector(v.part[i], Reg<To>); });
}

// Each operator takes a vector or a scalar on its right.
#define MICROSCALE_OPERATOR(op)                                          \
  template <class T>                                                     \
  inline Vec<T> operator op(Vec<T> a, Vec<T> b) {                        \
    return from_parts<T>([&](int i) { return a.part[i] op b.part[i]; }); \
  }                                                                      \
  template <class T>                                                     \
  inline Vec<T> operator op(Vec<T> a, std::type_identity_t<T> b) {       \
    return from_parts<T>([&](int i) { return a.part[i] op b; });         \
  }
MICROSCALE_OPERATOR(+)
MICROSCALE_OPERATOR(-)
MICROSCALE_OPERATOR(*)
MICROSCALE_OPERATOR(/)
MICROSCALE_OPERATOR(&)
MICROSCALE_OPERATOR(|)
MICROSCALE_OPERATOR(^)
MICROSCALE_OPERATOR(<<)
MICROSCALE_OPERATOR(>>)
#undef MICROSCALE_OPERATOR

// Returns a < b ? if_less : otherwise, lane by lane.
template <class T, class U>
inline Vec<U> where_less(Vec<T> a, Vec<T> b, Vec<U> if_less, Vec<U> otherwise) {
  return from_parts<U>(
      [&](int i) { return a.part[i] < b.part[i] ? if_less.part[i] : otherwise.part[i]; });
}

// Both min and max propagate a NaN in `a`.
template <class T>
inline Vec<T> min(Vec<T> a, Vec<T> b) {
  return from_parts<T>([&](int i) { return lesser(a.part[i], b.part[i]); });
}

template <class T>
inline Vec<T> max(Vec<T> a, Vec<T> b) {
  return from_parts<T>([&](int i) { return greater(a.part[i], b.part[i]); });
}

inline F32 multiply_add(F32 a, F32 b, F32 c) {
  return from_parts<float>([&](int i) { return multiply_add(a.part[i], b.part[i], c.part[i]); });
}

// Returns the bits of |v|. As integers they order like the floats, with NaN above infinity.
inline I32 magnitude_bits(F32 v) { return view<int32_t>(v) & int32_t(kMagnitudeMask); }

inline Reg<int32_t> max_of_parts(I32 v) {
  Reg<int32_t> largest = v.part[0];
  unroll<kParts>([&](int i) { largest = greater(largest, v.part[i]); });
  return largest;
}

inline int32_t reduce_max(I32 v) { return reduce_max(max_of_parts(v)); }

// Combines each pair of adjacent 32-bit lanes: first those of `a`, then those of `b`.
template <class Register, class Combine>
inline Register pairwise(Register a, Register b, Combine combine) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__  // GCC has __builtin_shufflevector only from version 12.
    return combine(__builtin_shufflevector(a, b, (2 * kLane)...),
                   __builtin_shufflevector(a, b, (2 * kLane + 1)...));
#else
    const Reg<int32_t> even = {(2 * kLane)...};
    return combine(__builtin_shuffle(a, b, even), __builtin_shuffle(a, b, even + 1));
#endif
  }(std::make_integer_sequence<int, kRegisterLanes>{});
}

template <int kCount, class Make>
inline Reg<int32_t> max_tree(int first, Make make) {
  if constexpr (kCount == 1) {
    return max_of_parts(make(first));
  } else {
    return pairwise(max_tree<kCount / 2>(first, make),
                    max_tree<kCount / 2>(first + kCount / 2, make),
                    [](auto a, auto b) { return greater(a, b); });
  }
}

// Lane i gets reduce_max(make(i)), with a quarter of the shuffles of 16 separate reductions.
template <class Make>
inline I32 reduce_max_each(Make make) {
  return from_parts<int32_t>(
      [&](int i) { return max_tree<kRegisterLanes>(i * kRegisterLanes, make); });
}

inline U8 lookup(U8 table, U8 index) {
  return from_parts<uint8_t>([&](int i) { return lookup(table.part[i], index.part[i]); });
}

inline U8 with_sign(U8 v, U8 signs) {
  return from_parts<uint8_t>([&](int i) { return with_sign(v.part[i], signs.part[i]); });
}

// Returns the constant vector whose lane i is entry(i).
template <class T, class Entry>
inline Vec<T> tabulate(Entry entry) {
  constexpr int kCount = kRegisterBytes / sizeof(T);
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return from_parts<T>([&](int i) { return Reg<T>{T(entry(i * kCount + kIndex))...}; });
  }(std::make_integer_sequence<int, kCount>{});
}

// Returns a constant table for `lookup`, which repeats entry(0), ..., entry(15).
template <class Entry>
inline U8 byte_table(Entry entry) {
  return tabulate<uint8_t>([&](int i) { return entry(i % 16); });
}

// Returns byte kByte of each 32-bit lane, zero-extended. Bytes 1 and 2 use a shuffle if it is fast.
template <int kByte>
inline I32 lane_byte(U8 v) {
  if constexpr (kFastLookup && (kByte == 1 || kByte == 2))
    return view<int32_t>(lookup(v, byte_table([](int i) { return i % 4 ? 128 : i + kByte; })));
  return from_parts<int32_t>([&](int i) { return Reg<uint32_t>(v.part[i]) >> 8 * kByte & 255; });
}

inline U32 widen_bytes(const uint8_t* from) {
  return from_parts<uint32_t>([&](int i) { return load_bytes(from + i * kRegisterLanes); });
}

inline void narrow_to_bytes(uint8_t* to, U32 v) { store_bytes(v.part, to); }

// Forces `v` to be computed here, in registers. Otherwise the compiler gathers a long unrolled sum
// into one expression, computes all the operands first, and spills them.
template <class T>
inline Vec<T> pin(Vec<T> v) {
#if defined(MICROSCALE_REGISTER_CONSTRAINT)
  unroll<kParts>([&](int i) { asm volatile("" : MICROSCALE_REGISTER_CONSTRAINT(v.part[i])); });
#endif
  return v;
}

// Hides a pointer's origin from the compiler, which would otherwise compute every fixed offset from
// the pointer before the loop, and spill them.
template <class T>
inline T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

inline I32 splat_bytes(const void* from) {
  return from_parts<int32_t>([all = broadcast_bytes(from)](int) { return all; });
}

// Stops the compiler from keeping loaded values across this point, because it would hoist a loop's
// broadcasts and then spill them. Pass a local array as `local` to force its reload too.
inline void compiler_barrier(const void* local = nullptr) {
  asm volatile("" : : "g"(local) : "memory");
}

// Prefetches kLines lines of data that is read once, with the hint that suits this processor. The
// address may lie past a buffer's end, because a prefetch never faults.
template <int kLines = 1>
inline void prefetch(Hint hint, const void* base, uint64_t offset) {
  const auto lines = [&](auto locality) {
    unroll<kLines>([&](int line) {
      const auto address = reinterpret_cast<const void*>(uintptr_t(base) + offset + 64 * line);
      __builtin_prefetch(address, 0, decltype(locality)::value);
    });
  };
  if (hint == Hint::kNonTemporal) {
    lines(std::integral_constant<int, 0>{});
  } else if (hint == Hint::kL2) {
    lines(std::integral_constant<int, 2>{});
  } else {
    lines(std::integral_constant<int, 3>{});
  }
}

// A prefetch into every cache level, for data that is read again or written.
inline void prefetch_to_keep(const void* base, uint64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 3);
}

}  // namespace microscale::MICROSCALE_ISA
