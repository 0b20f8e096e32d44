// The variant for AVX-512 without VNNI: Skylake servers.
#pragma once

#include "isa/x86_512.h"
// This needs the operations above.
#include "isa/pair_dot.h"
