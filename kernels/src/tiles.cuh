// The counted and bulk protocols. Both move whole blocks of data and then signal a step's worth:
// counted through the bytes that the transfers themselves count, bulk with a fence and a mark.
#pragma once

#include "src/signals.cuh"

namespace weft::kernels {

// Mover makes a step's moves: Reducing or Offloading.
template <class Mover>
struct Tiles {
  WEFT_FN static bool run(Channel& channel, const Step& step, const Turn& turn) {
    if (turn.checksHellos || step.waitCount() != 0) {
      const bool agreed = !turn.checksHellos || !channel.greets() || channel.checkHellos();
      if (!Cta::all(agreed && awaitSignals(channel, step, turn.round))) return false;
    }
    const bool moved = Mover(channel, step).moveAll();
    if (!Cta::all(channel.port.healthy() && moved)) return false;
    return giveSignals(channel, step, turn);
  }
};

// What movers share: dealing out blocks, and reading and writing them.
class Blocks {
 public:
  WEFT_FN Blocks(Channel& channel, const Step& step) : channel_(channel), step_(step) {}

 protected:
  WEFT_FN bool has(weft_flag flag) const { return channel_.args.flags & flag; }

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

  // A peer's buffer and a mailbox are aligned and padded, so only a local buffer can be ragged.
  template <bool kRagged, u32 kDepth>
  WEFT_FN static void readLocal(Block<kDepth>& in, Place from, u32 offset, u32 bytes) {
    if (kRagged && !from.isMailbox()) {
      in.loadBytes(from.local() + offset, bytes);
    } else {
      in.load(from.local() + offset, unitsIn(bytes));
    }
  }

  // Calls send(place) for each place but the first if that is local.
  template <bool kRagged, bool kMulticasts, u32 kDepth, class Send>
  WEFT_FN void write(const Block<kDepth>& out, Cursor places, u32 count, u32 offset, u32 bytes,
                     Send send) const {
    const u32 units = unitsIn(bytes);
    const Place first = places.place();
    const u32 own = !first.isRemote();
    if (own)
      kRagged ? out.storeBytes(first.local() + offset, bytes) : out.store(first.local() + offset, units);
    if (own == count) return;
    // A multicast in place comes back over the input that this warp has just read.
    if (kMulticasts && first.isEveryone() && !first.isMailbox() && has(WEFT_IN_PLACE) &&
        step_.ownSource() != 0)
      channel_.port.fenceOwnReads();
    channel_.port.sending(out, units, [&] {
      WEFT_NO_UNROLL
      for (u32 i = own; i < count; ++i) send((places + i).place());
    });
  }

  template <bool kRagged, bool kMulticasts, u32 kDepth>
  WEFT_FN void put(Place to, const Block<kDepth>& out, u32 offset, u32 bytes) const {
    reach<kMulticasts>(to, offset, [&](auto at) {
      if (kRagged && !to.isMailbox() && !has(WEFT_COUNTED)) {
        channel_.port.sendBytes(at, out, bytes);
      } else {
        sendUnits<Copy>(at, out, unitsIn(bytes));
      }
    });
  }

  // Calls use() with a Remote or a Multicast.
  template <bool kMulticasts, class Use>
  WEFT_FN static void reach(Place place, u32 offset, Use use) {
    if constexpr (kMulticasts) {
      if (place.isEveryone()) return use(place.everyone() + offset);
    }
    use(place.remote() + offset);
  }

  // R is Copy or a Reduction.
  template <class R, class To, u32 kDepth>
  WEFT_FN void sendUnits(To to, const Block<kDepth>& out, u32 units) const {
    if (Port::kCanCount && has(WEFT_COUNTED)) {
      channel_.port.template sendCounted<R>(to, channel_.counterFrom(channel_.args.rank), out, units);
    } else {
      channel_.port.template send<R>(to, out, units);
    }
  }

  Channel& channel_;
  Step step_;
};

}  // namespace weft::kernels
