// Moves that leave their arithmetic to the fabric: reds, pullReds and multicast copies. Each has one source.
// They have a kernel of their own, since a pullRed takes most of a thread's registers.
#pragma once

#include "src/tiles.cuh"

namespace weft::kernels {

class Offloading : public Blocks {
 public:
  using Blocks::Blocks;

  WEFT_FN bool moveAll() const {
    const auto whole = [&](const Move& move, u32 offset, u32 bytes) {
      return carry<4, false>(move, offset, bytes);
    };
    const auto ragged = [&](const Move& move, u32 offset, u32 bytes) {
      return carry<1, true>(move, offset, bytes);
    };
    return eachWhole<4>(whole) && eachRagged(ragged);
  }

 private:
  template <u32 kDepth, bool kRagged>
  WEFT_FN bool carry(const Move& move, u32 offset, u32 bytes) const {
    const u32 units = unitsIn(bytes);
    const Place from = move.sources().place();
    Block<kDepth> block;
    block.clear();
    if (!from.isEveryone()) {
      readLocal<kRagged>(block, from, offset, bytes);
    } else if (!channel_.port.pulling(block, units, [&] { pull(block, from.everyone() + offset, units); })) {
      return false;
    }
    if (has(WEFT_ACCUMULATES)) accumulate(block, from, offset, units);
    write<kRagged, true>(block, move.destinations(), move.destinationCount, offset, bytes, [&](Place to) {
      if (!step_.reds()) return put<kRagged, true>(to, block, offset, bytes);
      reach<true>(to, offset, [&](auto at) { red(at, block, units); });
    });
    return true;
  }

  // Translates to or from an accumulator's form, and empties one that has been read.
  template <u32 kDepth>
  WEFT_FN void accumulate(Block<kDepth>& block, Place from, u32 offset, u32 units) const {
    block.eachUnit(units, [&](u32 slot, u32 unit) {
      WEFT_UNROLL
      for (u32 word = 0; word < 4; ++word)
        block.slots[slot].words[word] ^= channel_.args.identity >> word % 2 * 32;
      if (from.isMailbox()) (from.local() + (offset + unit * kUnitBytes)).store(Unit{});
    });
  }

  template <u32 kDepth>
  WEFT_FN void pull(Block<kDepth>& block, Multicast from, u32 units) const {
    dispatch([&](auto reduction) {
      if constexpr (reduction.kPull) channel_.port.template pull<decltype(reduction)>(block, from, units);
    });
  }

  // Only exact reductions are multicast, since their order of arrival does not show.
  template <class To, u32 kDepth>
  WEFT_FN void red(To to, const Block<kDepth>& block, u32 units) const {
    dispatch([&](auto reduction) {
      using R = decltype(reduction);
      using T = typename R::Element;
      constexpr bool kAccumulates =
          (kSame<T, u32> || kSame<T, u64>) && R::kOp != Op::kMin && R::kOp != Op::kAnd;
      if constexpr (kSame<To, Remote> || kAccumulates) sendUnits<R>(to, block, units);
    });
  }

  template <class Visit>
  WEFT_FN void dispatch(Visit visit) const {
    // clang-format off
    switch (channel_.args.offload) {
      case WEFT_SUM_U32:  return visit(Reduction<Op::kSum, u32>{});
      case WEFT_SUM_U64:  return visit(Reduction<Op::kSum, u64>{});
      case WEFT_SUM_F16:  return visit(Reduction<Op::kSum, Half>{});
      case WEFT_SUM_BF16: return visit(Reduction<Op::kSum, BFloat>{});
      case WEFT_SUM_F32:  return visit(Reduction<Op::kSum, float>{});
      case WEFT_SUM_F64:  return visit(Reduction<Op::kSum, double>{});
      case WEFT_MIN_U32:  return visit(Reduction<Op::kMin, u32>{});
      case WEFT_MIN_I32:  return visit(Reduction<Op::kMin, i32>{});
      case WEFT_MIN_U64:  return visit(Reduction<Op::kMin, u64>{});
      case WEFT_MIN_I64:  return visit(Reduction<Op::kMin, i64>{});
      case WEFT_MAX_U32:  return visit(Reduction<Op::kMax, u32>{});
      case WEFT_MAX_I32:  return visit(Reduction<Op::kMax, i32>{});
      case WEFT_MAX_U64:  return visit(Reduction<Op::kMax, u64>{});
      case WEFT_MAX_I64:  return visit(Reduction<Op::kMax, i64>{});
      case WEFT_AND_BITS: return visit(Reduction<Op::kAnd, u64>{});
      case WEFT_OR_BITS:  return visit(Reduction<Op::kOr, u64>{});
      default:            return visit(Reduction<Op::kXor, u64>{});
    }
    // clang-format on
  }
};

}  // namespace weft::kernels
