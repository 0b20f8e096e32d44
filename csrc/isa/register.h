// Included by each instruction set's header, after it has defined MICROSCALE_REGISTER_BYTES.
//
// Registers are the compiler's own vector types, so arithmetic, shifts and comparisons need no
// intrinsics. Each header adds the operations that need them; isa/scalar.h documents those.
#pragma once

#include <cstdint>
#include <utility>

#include "core/bits.h"

namespace microscale::MICROSCALE_ISA {

inline constexpr int kRegisterBytes = MICROSCALE_REGISTER_BYTES;
inline constexpr int kRegisterLanes = kRegisterBytes / 4;

template <class T>
struct RegisterOf {
  typedef T type __attribute__((vector_size(kRegisterBytes)));
};

template <class T>
using Reg = typename RegisterOf<T>::type;

// Copies four bytes to every lane. Loading them as a float avoids a general-purpose register.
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
