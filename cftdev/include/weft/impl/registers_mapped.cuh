// Puts, reds and pullReds between one thread's registers and peer-mapped memory.
#pragma once

#include "weft/impl/instructions_mapped.cuh"

namespace weft::impl {

// What multimem instructions can do.
template <class R>
constexpr bool kSwitchWrites = WEFT_SM90 && (R::kOp == Op::kSum || sizeof(typename R::Element) >= 4);
template <>
constexpr bool kSwitchWrites<Copy> = WEFT_SM90;
template <class R>
constexpr bool kSwitchPulls = WEFT_SM90 && sizeof(typename R::Element) > 1;

// These have instructions that take a whole unit.
template <class R>
constexpr bool kAddsFloats =
    R::kOp == Op::kSum && (kSame<typename R::Element, float> || sizeof(typename R::Element) == 2);

// A float red flushes subnormals, which can change the sum only with an operand below 2^-100.
WEFT_FN bool outweighsSubnormals(u32 bits) { return (bits >> 23 & 0xff) >= 127 - 100; }

// It loops only when another thread has got through, so it needs no deadline.
template <class R>
WEFT_FN void swapIn(Remote to, u32 value) {
  u32 seen = 0, expected;
  do {
    expected = seen;
    seen = isa::compareSwap(to, expected, R::combineWords(expected, value));
  } while (seen != expected);
}

template <class R, bool kMultimem, class Word>
WEFT_FN void reduceInto(Remote to, Word value) {
  using T = typename R::Element;
  if constexpr (kMultimem) {
    isa::multimemRed<R>(to, value);
  } else if constexpr (kSame<T, float>) {
    outweighsSubnormals(value) ? isa::red<R>(to, value) : swapIn<R>(to, value);
  } else if constexpr (sizeof(T) >= 4) {
    isa::red<R>(to, value);
  } else if constexpr (WEFT_SM90 && R::kOp == Op::kSum) {
    isa::redAddPair<T>(to, value);
  } else {
    swapIn<R>(to, value);
  }
}

// R is Copy or a Reduction.
template <class R, bool kMultimem>
WEFT_FN void writeUnit(Remote to, const Unit& unit) {
  if constexpr (kSame<R, Copy>) {
    if constexpr (kMultimem) return isa::multimemStore(to, unit);
    isa::mapped(to).store(unit);
  } else if constexpr (sizeof(typename R::Element) == 8) {
    reduceInto<R, kMultimem>(to, bitCast<UnitHalves>(unit).low);
    reduceInto<R, kMultimem>(to + 8, bitCast<UnitHalves>(unit).high);
  } else {
    using T = typename R::Element;
    if constexpr (WEFT_SM90 && !kMultimem && kAddsFloats<R>) {
      bool exact = true;
      WEFT_UNROLL
      for (const u32 word : unit.words) exact &= sizeof(T) == 2 || outweighsSubnormals(word);
      if (exact) return isa::redAddUnit<T>(to, unit);
    }
    WEFT_UNROLL
    for (u32 word = 0; word < 4; ++word) reduceInto<R, kMultimem>(to + 4 * word, unit.words[word]);
  }
}

template <class R>
WEFT_FN Unit pullUnit(Remote from) {
  using T = typename R::Element;
  if constexpr (sizeof(T) == 8) {
    return bitCast<Unit>(
        UnitHalves{isa::multimemLoadReduce<R, u64>(from), isa::multimemLoadReduce<R, u64>(from + 8)});
  } else if constexpr (kAddsFloats<R>) {
    return isa::multimemLoadSum<T>(from);
  } else {
    Unit unit;
    WEFT_UNROLL
    for (u32 word = 0; word < 4; ++word) unit.words[word] = isa::multimemLoadReduce<R, u32>(from + 4 * word);
    return unit;
  }
}

}  // namespace weft::impl
