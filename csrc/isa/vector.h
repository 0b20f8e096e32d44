// The 64-byte vector that kernels are written in: one, two or four registers, by instruction set.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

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

// Calls body(count) with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
inline void with_constant(int count, Body body) {
  unroll<kMost>([&](auto i) {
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

// The vector whose register i is make(i).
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

// The same bits as another type.
template <class To, class From>
inline Vec<To> view(Vec<From> v) {
  return from_parts<To>([&](int i) { return v.part[i]; });
}

// The same numbers as another 32-bit type; floats are truncated.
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

// a < b ? if_less : otherwise, lane by lane.
template <class T, class U>
inline Vec<U> where_less(Vec<T> a, Vec<T> b, Vec<U> if_less, Vec<U> otherwise) {
  return from_parts<U>(
      [&](int i) { return a.part[i] < b.part[i] ? if_less.part[i] : otherwise.part[i]; });
}

// A NaN in `a` comes through both.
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

// The bits of |v|. As integers they order like the floats, with NaN above infinity.
inline I32 magnitude_bits(F32 v) { return view<int32_t>(v) & int32_t(kMagnitudeMask); }

inline Reg<int32_t> largest_part(I32 v) {
  Reg<int32_t> largest = v.part[0];
  unroll<kParts>([&](int i) { largest = greater(largest, v.part[i]); });
  return largest;
}

inline int32_t largest_lane(I32 v) { return largest_lane(largest_part(v)); }

// Halves each of two registers, by taking the larger of every two neighbouring lanes.
inline Reg<int32_t> larger_neighbours(Reg<int32_t> a, Reg<int32_t> b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__  // GCC has this builtin only from 12 on
    return greater(__builtin_shufflevector(a, b, (2 * kLane)...),
                   __builtin_shufflevector(a, b, (2 * kLane + 1)...));
#else
    const Reg<int32_t> even = {(2 * kLane)...};
    return greater(__builtin_shuffle(a, b, even), __builtin_shuffle(a, b, even + 1));
#endif
  }(std::make_integer_sequence<int, kRegisterLanes>{});
}

template <int kCount, class Make>
inline Reg<int32_t> fold_vectors(int first, Make make) {
  if constexpr (kCount == 1) {
    return largest_part(make(first));
  } else {
    return larger_neighbours(fold_vectors<kCount / 2>(first, make),
                             fold_vectors<kCount / 2>(first + kCount / 2, make));
  }
}

// Lane i gets largest_lane(make(i)), for a quarter of the shuffles.
template <class Make>
inline I32 largest_lanes(Make make) {
  return from_parts<int32_t>(
      [&](int i) { return fold_vectors<kRegisterLanes>(i * kRegisterLanes, make); });
}

inline U8 lookup(U8 table, U8 index) {
  return from_parts<uint8_t>([&](int i) { return lookup(table.part[i], index.part[i]); });
}

template <int kByte>
inline I32 lane_byte(U8 v) {
  return from_parts<int32_t>([&](int i) { return lane_byte<kByte>(Reg<uint32_t>(v.part[i])); });
}

// The constant vector that repeats entry(0), ..., entry(15).
template <class Entry>
inline U8 byte_table(Entry entry) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return from_parts<uint8_t>([&](int) { return Reg<uint8_t>{uint8_t(entry(kIndex % 16))...}; });
  }(std::make_integer_sequence<int, kRegisterBytes>{});
}

inline U32 widen_bytes(const uint8_t* from) {
  return from_parts<uint32_t>([&](int i) { return load_bytes(from + i * kRegisterLanes); });
}

inline void narrow_to_bytes(uint8_t* to, U32 v) { store_bytes(v.part, to); }

// Fixes a value's place in the order of operations. Without this the compiler gathers long
// unrolled sums into one expression, works out all the operands first, and spills them.
template <class T>
inline Vec<T> pin(Vec<T> v) {
#if defined(MICROSCALE_REGISTER_CONSTRAINT)
  unroll<kParts>([&](int i) { asm volatile("" : MICROSCALE_REGISTER_CONSTRAINT(v.part[i])); });
#endif
  return v;
}

// Hides where a pointer came from. Otherwise the compiler works out every fixed offset from it
// before the loop, and spills those too.
template <class T>
inline T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

inline I32 splat_bytes(const void* from) {
  return from_parts<int32_t>([all = broadcast_bytes(from)](int) { return all; });
}

// Keeps the compiler from holding loaded values across this point. It would hoist a loop's
// broadcasts out of it, only to spill them. `local` names a local array to forget as well.
inline void forget_memory(const void* local = nullptr) {
  asm volatile("" : : "g"(local) : "memory");
}

// For data that is read once, so that it does not push the caller's own out of L2 and L3. The
// address may lie past a buffer's end: a prefetch never faults.
inline void prefetch(const void* base, uint64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, 0);
}

}  // namespace microscale::MICROSCALE_ISA
