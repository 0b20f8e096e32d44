// The variant for AVX2 with FMA and F16C: Haswell, Zen and later.
#pragma once

#include "isa/x86_256.h"
// This needs the operations above.
#include "isa/pair_dot.h"
