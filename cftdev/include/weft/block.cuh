// A run of units spread over a warp's registers.
#pragma once

#include "weft/base.cuh"
#include "weft/coop.cuh"
#include "weft/memory.cuh"

namespace weft {

// The host pays per transfer and has no registers to save, so its blocks are longer.
constexpr u32 kBlockScale = WEFT_CPU && !WEFT_COUNTING ? 4 : 1;

// On a GPU each lane holds kDepth of the block's units.
template <u32 kDepth>
struct Block {
  static constexpr u32 kUnits = kDepth * kWarpThreads * kBlockScale;
  static constexpr u32 kBytes = kUnits * kUnitBytes;
  static constexpr u32 kSlots = WEFT_CPU ? kUnits : kDepth;

#if WEFT_CPU
  alignas(64) Unit slots[kSlots];
#else
  Unit slots[kSlots];
#endif

  // Calls visit(slot, unit) for each of this lane's units among the block's first `units`.
  template <class Visit>
  WEFT_FN static void eachUnit(u32 units, Visit visit) {
#if WEFT_CPU
    const u32 lanes = Warp::size();
    for (u32 slot = 0, unit = Warp::rank(); unit < units; ++slot, unit += lanes) visit(slot, unit);
#else
    WEFT_UNROLL
    for (u32 slot = 0; slot < kSlots; ++slot) {
      if (static_cast<i32>(units - Warp::rank()) > static_cast<i32>(slot * kWarpThreads))
        visit(slot, slot * kWarpThreads + Warp::rank());
    }
#endif
  }

  // Calls visit(slot) for at least those slots. For arithmetic, which on a GPU is cheaper done than skipped.
  template <class Visit>
  WEFT_FN static void eachSlot([[maybe_unused]] u32 units, Visit visit) {
#if WEFT_CPU
    eachUnit(units, [&](u32 slot, u32) { visit(slot); });
#else
    WEFT_UNROLL
    for (u32 slot = 0; slot < kSlots; ++slot) visit(slot);
#endif
  }

  // Gives a value to the slots that eachSlot visits and eachUnit does not.
  WEFT_FN void clear() {
#if !WEFT_CPU
    eachSlot(0, [&](u32 slot) { slots[slot] = Unit{}; });
#endif
  }

  // Where a slot of this lane lies in a block that starts at a place. The slots share one address in a
  // register.
  template <class Place>
  WEFT_FN static Place placeOf(u32 slot, Place start) {
    return start + Warp::rank() * kUnitBytes + slot * Warp::size() * kUnitBytes;
  }

  // Span is Local or Shared, aligned to 16 bytes.
  template <class Span>
  WEFT_FN void load(Span from, u32 units, Site site = {}) {
#if WEFT_CPU
    if (movesAtOnce())
      return cpu::machine->copy(reinterpret_cast<u8*>(slots), bytesAt(from), units * kUnitBytes,
                                stream(from));
#endif
    eachUnit(units, [&](u32 slot, u32) { slots[slot] = placeOf(slot, from).template load<Unit>(site); });
  }

  template <class Span>
  WEFT_FN void store(Span to, u32 units, Site site = {}) const {
#if WEFT_CPU
    if (movesAtOnce())
      return cpu::machine->copy(bytesAt(to), reinterpret_cast<const u8*>(slots), units * kUnitBytes,
                                stream(to));
#endif
    eachUnit(units, [&](u32 slot, u32) { placeOf(slot, to).store(slots[slot], site); });
  }

  WEFT_FN void loadOnce(Local from, u32 units, Site site = {}) {
    if constexpr (WEFT_CPU) return load(from, units, site);
    eachUnit(units, [&](u32 slot, u32) { slots[slot] = placeOf(slot, from).loadOnce(site); });
  }

  WEFT_FN void storeOnce(Local to, u32 units, Site site = {}) const {
    if constexpr (WEFT_CPU) return store(to, units, site);
    eachUnit(units, [&](u32 slot, u32) { placeOf(slot, to).storeOnce(slots[slot], site); });
  }

  // As load and store, for any length and alignment.
  WEFT_FN void loadBytes(Local from, u32 bytes, Site site = {}) {
    eachUnit(unitsIn(bytes), [&](u32 slot, u32 unit) {
      const u32 at = unit * kUnitBytes;
      slots[slot] = loadRagged(from + at, lesser(bytes - at, kUnitBytes), site);
    });
  }

  WEFT_FN void storeBytes(Local to, u32 bytes, Site site = {}) const {
    eachUnit(unitsIn(bytes), [&](u32 slot, u32 unit) {
      const u32 at = unit * kUnitBytes;
      storeRagged(to + at, slots[slot], lesser(bytes - at, kUnitBytes), site);
    });
  }

#if WEFT_CPU
 private:
  // A warp of one lane holds the units in order, and with no model nothing needs to see each access.
  static bool movesAtOnce() { return Warp::size() == 1 && !cpu::machine->checking; }
  static u8* bytesAt(Shared place) { return place.operand(); }
  static u8* bytesAt(Local place) { return reinterpret_cast<u8*>(place.address()); }
  static const u8* stream(Shared) { return nullptr; }
  static const u8* stream(Local place) { return bytesAt(place); }
#endif
};

}  // namespace weft
