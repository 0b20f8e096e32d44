#pragma once

#include "core/formats.h"

namespace microscale {

// NVFP4's global scale for values whose largest finite magnitude is `amax`.
float global_scale_for(float amax, Rule rule);

}  // namespace microscale
