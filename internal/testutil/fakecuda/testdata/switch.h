// The NVSwitch's table of multicast objects and endpoints.
#pragma once

#include <memory>

#include "settings.h"

// Each object that has a place holds a copy.
inline const auto switchTable = std::make_shared<char>();

// Returns null if the table is full.
inline std::shared_ptr<char> placeInSwitch() {
  return switchTable.use_count() - 1 < setting("FAKE_CUDA_MULTICASTS", 128) ? switchTable : nullptr;
}
