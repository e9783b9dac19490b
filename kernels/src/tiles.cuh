// The counted and bulk protocols. Both move whole blocks of data and then signal a step's worth:
// counted through the bytes that the transfers themselves count, bulk with a fence and a mark.
#pragma once

#include "src/channel.cuh"

namespace weft::kernels {

template <class Reducer>
class Tiles {
 public:
  WEFT_FN static bool run(Channel& channel, const Step& step, u32 round, u32 index, bool checksHellos) {
    const Tiles tiles(channel, step);
    if (checksHellos || step.waitCount() != 0) {
      const bool agreed = !checksHellos || !channel.greets() || channel.checkHellos();
      if (!Cta::all(agreed && tiles.awaitSignals(round))) return false;
    }
    const bool moved = tiles.moveAll();
    if (!Cta::all(channel.port.healthy() && moved)) return false;
    return step.signalCount() == 0 || tiles.signal(round, index);
  }

 private:
  using State = typename Reducer::State;

  WEFT_FN Tiles(Channel& channel, const Step& step)
      : channel_(channel), step_(step), reducer_(channel.args) {}

  WEFT_FN bool isCounted() const { return channel_.args.flags & WEFT_COUNTED; }

  WEFT_FN bool awaitSignals(u32 round) const {
    WEFT_NO_UNROLL
    for (u32 i = Cta::rank(); i < step_.waitCount(); i += Cta::size()) {
      const auto [what, peer] = (step_.waits() + i).pair();
      const bool arrived = isCounted() ? channel_.awaitCount(peer, roundToUnits(what))
                                       : channel_.awaitMark(WEFT_DESK_SIGNAL, peer, round, what);
      if (!arrived) return false;
      acquireTransfers();
    }
    return true;
  }

  WEFT_FN bool signal(u32 round, u32 index) const {
    if (isCounted()) {
      if (Warp::index() == 0) settleCounts();
      return true;
    }
    if (Warp::index() == 0) releaseTransfers();
    // What was read from a peer that has failed may be its caller's next data. Another warp looks
    // for the alarm while the fence is under way.
    if (channel_.isDirect() && !Cta::all(Cta::rank() != Cta::size() - 1 || channel_.watch().peersAlive()))
      return false;
    // A mark that fails has recorded its fault, which the next wait or the end of the kernel finds.
    if (Warp::index() == 0)
      channel_.mark(WEFT_DESK_SIGNAL, step_.signals(), step_.signalCount(), round, index);
    return true;
  }

  WEFT_FN void settleCounts() const {
    const u32 counter = channel_.counterFrom(channel_.args.rank);
    channel_.port.settleCounts(
        step_.signalCount(), [&](u32 i) { return channel_.at((step_.signals() + i).pair().b, counter); },
        [&](u32 i) { return roundToUnits((step_.signals() + i).pair().a); });
  }

  // Each shape keeps about eight units a thread in flight, however many sources there are.
  WEFT_FN bool moveAll() const {
    const u32 sources = step_.sourceCount();
    const u32 longest = channel_.program().longestPiece();
    if (channel_.args.flags & WEFT_MISALIGNED) return moveRagged(longest, false);
    bool moved;
    if (sources == 1 && step_.remainderCount() == 0) {
      moved = moveWhole<8, 1>(longest);
    } else if (Reducer::kLean && sources == 2) {
      moved = moveWhole<Reducer::kLean ? 4 : 1, Reducer::kLean ? 2 : 4>(longest);
    } else if (Reducer::kLean && sources <= 4) {
      moved = moveWhole<Reducer::kLean ? 2 : 1, 4>(longest);
    } else {
      moved = moveWhole<1, Reducer::kLean ? 8 : 4>(longest);
    }
    return moved && (channel_.args.message_bytes % kUnitBytes == 0 || moveRagged(longest, true));
  }

  // Moves the whole units of every move.
  template <u32 kDepth, u32 kBatch>
  WEFT_FN bool moveWhole(u32 longest) const {
    return step_.eachBlock(longest, Block<kDepth>::kBytes, [&](const Move& move, u32 block, u32 bytes) {
      const u32 whole = bytes - bytes % kUnitBytes;
      return whole == 0 || carry<kDepth, kBatch, false>(move, block * Block<kDepth>::kBytes, whole);
    });
  }

  // Moves everything, or only what moveWhole left, with accesses that assume no alignment.
  WEFT_FN bool moveRagged(u32 longest, bool onlyTails) const {
    const u32 blockBytes = onlyTails ? longest : Block<1>::kBytes;
    return step_.eachBlock(longest, blockBytes, [&](const Move& move, u32 block, u32 bytes) {
      const u32 skipped = onlyTails ? bytes - bytes % kUnitBytes : 0;
      return skipped == bytes || carry<1, 2, true>(move, block * blockBytes + skipped, bytes - skipped);
    });
  }

  template <u32 kDepth, u32 kBatch, bool kRagged>
  WEFT_FN bool carry(const Move& move, u32 offset, u32 bytes) const {
    using Lanes = Block<kDepth>;
    const u32 units = unitsIn(bytes);
    Lanes in[kBatch];
    if (kBatch == 1 || (kRagged && move.sourceCount == 1 && step_.remainderCount() == 0)) {
      if (!read<kRagged>(in, move.sources(), 1, offset, bytes)) return false;
      write<kRagged>(in[0], move.destinations(), move.destinationCount, offset, bytes);
    } else if constexpr (kBatch > 1) {
      State states[Lanes::kSlots];
      Lanes::eachSlot(units, [&](u32 slot) { states[slot] = reducer_.start(); });
      u32 done = 0;
      WEFT_NO_UNROLL
      do {
        const Cursor sources = move.sources() + done;
        const u32 count = move.sourceCount - done;
        if (!read<kRagged>(in, sources, count, offset, bytes)) return false;
        const u32 weighted = weightedAmong<Reducer, kBatch>(sources, count);
        Lanes::eachSlot(units, [&](u32 slot) { fold(states[slot], in, slot, count, weighted); });
        done += kBatch;
        // Deep shapes serve one batch only, so that their sums need no registers while loads are in flight.
      } while (kDepth == 1 && done < move.sourceCount);

      Lanes& out = in[0];
      Lanes::eachSlot(units, [&](u32 slot) { out.slots[slot] = reducer_.result(states[slot]); });
      write<kRagged>(out, move.destinations(), move.destinationCount, offset, bytes);
      if (Reducer::kHasRemainder && step_.remainderCount() != 0) {
        Lanes::eachSlot(
            units, [&](u32 slot) { out.slots[slot] = reducer_.remainder(states[slot], out.slots[slot]); });
        write<kRagged>(out, move.remainders(), step_.remainderCount(), offset, bytes);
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

  // A peer's buffer and a mailbox are aligned and padded, so only local ones can be ragged.
  template <bool kRagged, u32 kDepth, u32 kBatch>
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
    if (channel_.isDirect() && !channel_.port.fetching(fetch)) return false;
    WEFT_UNROLL
    for (u32 i = 0; i < kBatch; ++i) {
      in[i].clear();
      if (i >= count) continue;
      const Place from = (sources + i).place();
      if (from.isRemote()) {
        channel_.port.take(in[i], i, from.remote() + offset, units);
      } else if (kRagged && !from.isMailbox()) {
        in[i].loadBytes(from.local() + offset, bytes);
      } else {
        in[i].load(from.local() + offset, units);
      }
    }
    return true;
  }

  // Only the first place can be local.
  template <bool kRagged, u32 kDepth>
  WEFT_FN void write(const Block<kDepth>& out, Cursor places, u32 count, u32 offset, u32 bytes) const {
    const u32 units = unitsIn(bytes);
    const Place first = places.place();
    const u32 own = !first.isRemote();
    if (own)
      kRagged ? out.storeBytes(first.local() + offset, bytes) : out.store(first.local() + offset, units);
    if (own == count) return;
    channel_.port.sending(out, units, [&] {
      WEFT_NO_UNROLL
      for (u32 i = own; i < count; ++i) {
        const Place to = (places + i).place();
        if (isCounted()) {
          channel_.port.sendCounted(to.remote() + offset, channel_.counterFrom(channel_.args.rank), out,
                                    units);
        } else if (kRagged && !to.isMailbox()) {
          channel_.port.sendBytes(to.remote() + offset, out, bytes);
        } else {
          channel_.port.send(to.remote() + offset, out, units);
        }
      }
    });
  }

  Channel& channel_;
  Step step_;
  Reducer reducer_;
};

}  // namespace weft::kernels
