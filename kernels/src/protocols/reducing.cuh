// Moves that reduce in registers. Only the general reducer also multicasts and pre-scales.
#pragma once

#include "src/protocols/fusion.cuh"
#include "src/protocols/tiles.cuh"

namespace weft::kernels {

// kHeld says that it is the fallback in a direct kernel. That is rare, and its buffers are whole, aligned
// units, so it has one shape and compiles quickly.
template <class Reducer, class Fusion = Unfused, bool kHeld = false>
class Reducing : public Blocks {
 public:
  WEFT_FN Reducing(Channel& channel, const Step& step, u32 round)
      : Blocks(channel, step, round), reducer_(channel.args), fusion_(channel.args) {}

  WEFT_FN bool moveAll() const {
    if constexpr (kGeneral) {
      return channel_.port.multicasting([&] { return moveByShape(); }, has(WEFT_MULTICASTS));
    } else if constexpr (kHeld) {
      return moveWhole<1, 4>();
    } else {
      return moveByShape();
    }
  }

 private:
  using State = typename Reducer::State;
  static constexpr bool kGeneral = !Reducer::kLean;

  WEFT_FN bool moveByShape() const {
    bool moved;
    if constexpr (Fusion::kConverts) {
      moved = fusion_.convertsInput() && step_.ownSource() != 0 ? moveUnits<true>() : moveUnits<false>();
    } else {
      moved = moveUnits<false>();
    }
    return moved && eachRagged([&](const Move& move, u32 offset, u32 bytes) {
             return carry<1, 2, true, Fusion::kConverts>(move, offset, bytes);
           });
  }

  // Each shape keeps about eight units a thread in flight, however many sources there are. kConverts says
  // that one of them may be an input to convert.
  template <bool kConverts>
  WEFT_FN bool moveUnits() const {
    constexpr bool kHeavy = Fusion::kHeavy || kConverts;
    const u32 sources = step_.sourceCount();
    if (onlyCopies() && !prescales()) return moveWhole<kHeavy ? 4 : 8, 1, kConverts>();
    if constexpr (kGeneral) {
      return moveWhole<1, 4>();
    } else if constexpr (kHeavy) {
      return sources <= 2 ? moveWhole<2, 2, kConverts>() : moveWhole<1, 4, kConverts>();
    } else if constexpr (Fusion::kConverts) {
      return sources <= 4 ? moveWhole<2, 4>() : moveWhole<1, 8>();
    } else {
      return sources == 2 ? moveWhole<4, 2>() : sources <= 4 ? moveWhole<2, 4>() : moveWhole<1, 8>();
    }
  }

  WEFT_FN bool onlyCopies() const {
    return step_.sourceCount() == 1 && !fusion_.addsOutput(1) && !fusion_.addsBias(1) &&
           step_.remainderCount() == 0;
  }

  WEFT_FN bool prescales() const {
    if constexpr (kGeneral) return reducer_.prescales() && step_.ownSource() != 0;
    return false;
  }

  // Calls carry(move, offset, bytes) for the whole units of every move, unless they are misaligned.
  template <u32 kDepth, class Carry>
  WEFT_FN bool eachWhole(Carry carry) const {
    const auto visit = [&](const Move& move, u32 block, u32 bytes) {
      const u32 whole = bytes - bytes % kUnitBytes;
      return whole == 0 || carry(move, block * Block<kDepth>::kBytes, whole);
    };
    return has(WEFT_MISALIGNED) || step_.eachBlock(channel_.args.piece_bytes, Block<kDepth>::kBytes, visit);
  }

  // The same for what eachWhole leaves, in blocks of depth 1 that may have any length and alignment.
  template <class Carry>
  WEFT_FN bool eachRagged(Carry carry) const {
    const bool onlyTails = !has(WEFT_MISALIGNED);
    if (onlyTails && channel_.args.message_bytes % kUnitBytes == 0) return true;
    const u32 blockBytes = onlyTails ? channel_.args.piece_bytes : Block<1>::kBytes;
    return step_.eachBlock(
        channel_.args.piece_bytes, blockBytes, [&](const Move& move, u32 block, u32 bytes) {
          const u32 skipped = onlyTails ? bytes - bytes % kUnitBytes : 0;
          return skipped == bytes || carry(move, block * blockBytes + skipped, bytes - skipped);
        });
  }

  template <u32 kDepth, u32 kBatch, bool kConverts = false>
  WEFT_FN bool moveWhole() const {
    return eachWhole<kDepth>([&](const Move& move, u32 offset, u32 bytes) {
      return carry<kDepth, kBatch, false, kConverts>(move, offset, bytes);
    });
  }

  template <u32 kDepth, u32 kBatch, bool kRagged, bool kConverts>
  WEFT_FN bool carry(const Move& move, u32 offset, u32 bytes) const {
    using Lanes = Block<kDepth>;
    const u32 units = unitsIn(bytes);
    Lanes in[kBatch];
    if (kBatch == 1 || ((kRagged || kGeneral || kHeld) && onlyCopies())) {
      if (!read<kRagged, kConverts>(in, move.sources(), 1, offset, bytes)) return false;
      putAll<kRagged>(in[0], move.destinations(), move.destinationCount, offset, bytes);
    } else if constexpr (kBatch > 1) {
      State states[Lanes::kSlots];
      Lanes::eachSlot(units, [&](u32 slot) { states[slot] = reducer_.start(); });
      u32 done = 0;
      WEFT_NO_UNROLL
      do {
        const Cursor sources = move.sources() + done;
        const u32 count = move.sourceCount - done;
        if (!read<kRagged, kConverts>(in, sources, count, offset, bytes)) return false;
        const u32 weighted = weightedAmong<Reducer, kBatch>(sources, count);
        Lanes::eachSlot(units, [&](u32 slot) { fold(states[slot], in, slot, count, weighted); });
        done += kBatch;
        // Deep shapes serve one batch only, so that their sums need no registers while loads are in flight.
      } while (kDepth == 1 && done < move.sourceCount);

      // A call that keeps its sums converts no input.
      if constexpr (Fusion::kConverts && (kRagged || !kConverts)) {
        if (fusion_.keepsSums()) {
          eachPart<kDepth, !kRagged>(
              move.destinations().place().local() + offset, bytes, [&](u32 slot, Local to, u32 part) {
                fusion_.template storeSums<!kRagged>(to, reducer_.unrounded(states[slot]), part);
              });
          return true;
        }
      }
      if (Fusion::kAddsOutput && fusion_.addsBias(move.sourceCount)) {
        eachPart<kDepth, !kRagged>(
            move.destinations().place().local() + offset, bytes, [&](u32 slot, Local to, u32 part) {
              addTerm(reducer_, states[slot], fusion_.bias(to.address() - channel_.args.output, part));
            });
      }
      Lanes& out = in[0];
      if (Fusion::kAddsOutput && fusion_.addsOutput(move.sourceCount)) {
        readLocal(out, move.destinations().place(), offset, bytes, kRagged);
        Lanes::eachSlot(units, [&](u32 slot) { addTerm(reducer_, states[slot], out.slots[slot]); });
      }
      Lanes::eachSlot(units, [&](u32 slot) { out.slots[slot] = reducer_.result(states[slot]); });
      putAll<kRagged>(out, move.destinations(), move.destinationCount, offset, bytes);
      if (Reducer::kHasRemainder && step_.remainderCount() != 0) {
        Lanes::eachSlot(
            units, [&](u32 slot) { out.slots[slot] = reducer_.remainder(states[slot], out.slots[slot]); });
        putAll<kRagged>(out, move.remainders(), step_.remainderCount(), offset, bytes);
      }
    }
    return true;
  }

  template <u32 kDepth, u32 kBatch>
  WEFT_FN void fold(State& state, const Block<kDepth> (&in)[kBatch], u32 slot, u32 count,
                    u32 weighted) const {
    Unit units[kBatch];
    WEFT_UNROLL
    for (u32 i = 0; i < kBatch; ++i) units[i] = in[i].slots[slot];
    reducer_.fold(state, units, count, weighted);
  }

  template <bool kRagged, bool kConverts, u32 kDepth, u32 kBatch>
  WEFT_FN bool read(Block<kDepth> (&in)[kBatch], Cursor sources, u32 count, u32 offset, u32 bytes) const {
    static_assert(kDepth * kBatch <= kPortDepth);
    const u32 units = unitsIn(bytes);
    const auto fetch = [&] {
      WEFT_NO_UNROLL
      for (u32 i = 0; i < lesser(count, kBatch); ++i) {
        const Place from = (sources + i).place();
        if (from.isRemote()) channel_.port.template fetch<kDepth>(i, from.remote() + offset, units);
      }
    };
    if (has(WEFT_FETCHES) && !channel_.port.fetching(fetch)) return false;
    [[maybe_unused]] u32 converted = kBatch;
    WEFT_UNROLL
    for (u32 i = 0; i < kBatch; ++i) {
      in[i].clear();
      if (i >= count) continue;
      const Place from = (sources + i).place();
      if (from.isRemote()) {
        channel_.port.take(in[i], i, from.remote() + offset, units);
        continue;
      }
      if constexpr (kConverts) {
        if (from.isOwnInput() && fusion_.convertsInput()) converted = i;
      }
      if (converted != i) readLocal(in[i], from, offset, bytes, kRagged);
    }
    if constexpr (kConverts) {
      if (converted != kBatch) convert<kRagged>(in, converted, (sources + converted).place(), offset, bytes);
    }
    if constexpr (kGeneral && kBatch > 1) {
      if (prescales()) prescale(in, sources, count, units);
    }
    return true;
  }

  // Loads the rank's own input into its place in a batch, so that there is one copy of the converting code.
  template <bool kRagged, u32 kDepth, u32 kBatch>
  WEFT_FN void convert(Block<kDepth> (&in)[kBatch], u32 own, Place from, u32 offset, u32 bytes) const {
    Block<kDepth> input;
    fusion_.template loadBlock<!kRagged>(input, from.local() + offset, bytes);
    input.eachSlot(unitsIn(bytes), [&](u32 slot) {
      WEFT_UNROLL
      for (u32 i = 0; i < kBatch; ++i) in[i].slots[slot] = i == own ? input.slots[slot] : in[i].slots[slot];
    });
  }

  // Picks the rank's own input out of a batch, so that there is one copy of the scaling code.
  template <u32 kBatch>
  WEFT_FN void prescale(Block<1> (&in)[kBatch], Cursor sources, u32 count, u32 units) const {
    u32 own = 0;
    while (own < lesser(count, kBatch) && !(sources + own).place().isOwnInput()) ++own;
    if (own == lesser(count, kBatch)) return;
    Block<1>::eachSlot(units, [&](u32 slot) {
      Unit unit{};
      WEFT_UNROLL
      for (u32 i = 0; i < kBatch; ++i) unit = i == own ? in[i].slots[slot] : unit;
      unit = reducer_.prescale(unit);
      WEFT_UNROLL
      for (u32 i = 0; i < kBatch; ++i) in[i].slots[slot] = i == own ? unit : in[i].slots[slot];
    });
  }

  template <bool kRagged, u32 kDepth>
  WEFT_FN void putAll(const Block<kDepth>& out, Cursor places, u32 count, u32 offset, u32 bytes) const {
    if constexpr (Fusion::kConverts) {
      if (const Place own = places.place(); fusion_.convertsOutput() && !own.isRemote() && !own.isMailbox()) {
        eachPart<kDepth, !kRagged>(own.local() + offset, bytes, [&](u32 slot, Local to, u32 part) {
          fusion_.template storeOutput<!kRagged>(to, out.slots[slot], part);
        });
        if (--count == 0) return;
        places = places + 1;
      }
    }
    write<kGeneral>(out, places, count, offset, bytes, kRagged,
                    [&](Place to) { put<kGeneral>(to, out, offset, bytes, kRagged); });
  }

  Reducer reducer_;
  Fusion fusion_;
};

}  // namespace weft::kernels
