// Moves that leave their arithmetic to the fabric: reds, pullReds and multicast copies. Each has one source,
// except across the groups of a hierarchical plan.
#pragma once

#include "src/protocols/tiles.cuh"

namespace weft::kernels {

// On fabric a pullRed takes 140 registers, and a second one in the same loop spills. So there each
// weft_offload has a kernel that does that pullRed and no red, and one more kernel does the rest.
constexpr int kNoPull = -1, kAnyPull = -2;

template <int kPull>
class Offloading : public Blocks {
 public:
  using Blocks::Blocks;

  WEFT_FN bool moveAll() const {
    return step_.moveCount() == 0 || channel_.port.multicasting([&] {
      return step_.eachBlock(
          channel_.args.piece_bytes, Lanes::kBytes,
          [&](const Move& move, u32 block, u32 bytes) { return carry(move, block * Lanes::kBytes, bytes); });
    });
  }

 private:
  using Lanes = Block<4>;

  WEFT_FN bool carry(const Move& move, u32 offset, u32 bytes) const {
    const u32 units = unitsIn(bytes);
    const bool ragged = has(WEFT_MISALIGNED) || bytes % kUnitBytes != 0;
    const Place from = move.sources().place();
    Lanes block;
    block.clear();
    if (kPull == kNoPull || !from.isEveryone()) {
      readLocal(block, from, offset, bytes, ragged);
      if constexpr (kPull != kNoPull) foldOthers(block, move, offset, bytes, ragged);
    } else if (!pull(block, from.everyone() + offset, units)) {
      return false;
    } else if (has(WEFT_IN_PLACE) && !from.isMailbox() && !move.destinations().place().isRemote()) {
      channel_.port.fenceOwnPull();
    }
    if (kPull < 0 && has(WEFT_ACCUMULATES)) accumulate(block, from, offset, units);
    write<true>(block, move.destinations(), move.destinationCount, offset, bytes, ragged, [&](Place to) {
      if (kPull >= 0 || !step_.has(WEFT_STEP_REDS)) return put<true>(to, block, offset, bytes, ragged);
      reach<true>(to, offset, [&](auto at) { red(at, block, units); });
    });
    return true;
  }

  // Combines a move's further sources, which are local, and rounds after each as a switch may.
  WEFT_FN void foldOthers(Lanes& block, const Move& move, u32 offset, u32 bytes, bool ragged) const {
    WEFT_NO_UNROLL
    for (u32 source = 1; source < move.sourceCount; ++source) {
      Lanes next;
      next.clear();
      readLocal(next, (move.sources() + source).place(), offset, bytes, ragged);
      dispatch([&](auto reduction) {
        if constexpr (reduction.kPull) {
          block.eachSlot(unitsIn(bytes), [&](u32 slot) {
            block.slots[slot] = reduction.combineUnits(block.slots[slot], next.slots[slot]);
          });
        }
      });
    }
  }

  // Translates to or from an accumulator's form, and empties one that has been read.
  WEFT_FN void accumulate(Lanes& block, Place from, u32 offset, u32 units) const {
    block.eachUnit(units, [&](u32 slot, u32 unit) {
      WEFT_UNROLL
      for (u32 word = 0; word < 4; ++word)
        block.slots[slot].words[word] ^= channel_.args.identity >> word % 2 * 32;
      if (from.isMailbox()) (from.local() + (offset + unit * kUnitBytes)).store(Unit{});
    });
    // A later call's reds read the zeros.
    if (from.isMailbox()) releaseEarlierKernels();  // redundant: kernelEnd
  }

  WEFT_FN bool pull(Lanes& block, Multicast from, u32 units) const {
    return channel_.port.pull(block, from, units, [&](auto visit) {
      dispatch([&](auto reduction) {
        if constexpr (reduction.kPull) visit(reduction);
      });
    });
  }

  // Only exact reductions are multicast, since their order of arrival does not show.
  template <class To>
  WEFT_FN void red(To to, const Lanes& block, u32 units) const {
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
    switch (kPull >= 0 ? kPull : static_cast<int>(channel_.args.offload)) {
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
