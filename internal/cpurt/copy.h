// The loops that move a block's bytes.
#pragma once

#include "weft/base.cuh"

namespace weft::cpu {

// The ranges do not overlap. stream, unless null, is the one whose next block is worth fetching early.
void copyUnits(u8* to, const u8* from, u32 bytes, const u8* stream);

// As copyUnits, but each unit is written whole, for a rank that may be polling it.
void putUnits(u8* to, const u8* from, u32 bytes);

}  // namespace weft::cpu
