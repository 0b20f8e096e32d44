// Included by each instruction set's header, after it has set kRegisterBytes.
//
// Registers are the compiler's own vector types, so arithmetic, shifts and comparisons need no
// intrinsics. A header adds only what those cannot say; isa/scalar.h documents each operation.
#pragma once

#include <cstdint>

#include "core/bits.h"

namespace microscale::MICROSCALE_ISA {

template <class T, int kBytes>
struct RegisterOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

template <class T>
using Reg = typename RegisterOf<T, kRegisterBytes>::type;

inline constexpr int kRegisterLanes = kRegisterBytes / 4;

}  // namespace microscale::MICROSCALE_ISA
