// Included by each instruction set's header, after it has set kRegisterBytes.
//
// Registers are the compiler's own vector types, so arithmetic, shifts and comparisons need no
// intrinsics. A header adds only what those cannot say; isa/scalar.h documents each operation.
#pragma once

#include <cstdint>
#include <utility>

#include "core/bits.h"

namespace microscale::MICROSCALE_ISA {

template <class T, int kBytes>
struct RegisterOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

template <class T>
using Reg = typename RegisterOf<T, kRegisterBytes>::type;

inline constexpr int kRegisterLanes = kRegisterBytes / 4;

// Any four bytes, in every lane. Loaded as a float, they never pass through an integer register.
inline Reg<int32_t> broadcast_bytes(const void* from) {
  Reg<float> all = [four = read<float>(from)]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Reg<float>{(void(kLane), four)...};
  }(std::make_integer_sequence<int, kRegisterLanes>{});
#if defined(MICROSCALE_REGISTER_CONSTRAINT)
  asm("" : MICROSCALE_REGISTER_CONSTRAINT(all));
#endif
  return Reg<int32_t>(all);
}

}  // namespace microscale::MICROSCALE_ISA
