// The packets under a CTA's collectives.
//
// A call takes one round or more, and a round's number is the flag of all its packets. In each, every rank
// sends a header with the call's arguments to every other, and the round ends with a CTA sync once it has
// them all. A header thus says that its sender has read the round before, so rounds alternate between two
// halves of the scratch space with no further hand-shake.
//
// A channel's memory, as Go's device.NewChannels lays it out:
//
//   the last round's number | a header per rank, twice | a slot per rank, twice
#pragma once

#include "weft/context.cuh"
#include "weft/impl/call.cuh"
#include "weft/impl/cta_elements.cuh"

namespace weft::impl {

class CtaChannel {
 public:
  // The last two rounds of every period overwrite all slots, so no flag is left when its value comes again.
  static constexpr u32 kRefreshPeriod = 1u << 30;

  // Runs round(channel, stretch) for every `packets` packets of the call, and once if it is empty.
  template <class T, class Round>
  WEFT_FN static bool call(const Context& context, Shared memory, CtaCall call, u32 packets, Round round) {
    const Channels& channels = context.channels;
    const bool reserved = Cta::index() < channels.count;
    const u32 last = reserved ? lastRound(context).load<u32>() : 0;
    // A channel that has failed is out of step for good, and must send nothing more.
    const bool usable =
        Cta::rank() != 0 || (reserved ? Local(context.watch.error).poll() == 0
                                      : context.watch.fail(Fault::kNoChannel, channels.count));
    const bool suited = context.endpoints.has(kPcie) == splitsPackets() ||
                        (Cta::rank() == 0 && context.watch.fail(Fault::kWrongPackets, kNoRank));
    const bool began = Cta::all(usable && suited);
    CtaChannel channel(context, memory, call, last);
    const bool ok = began && channel.rounds<T>(packets * Stretch<T>::kPerPacket, round);
    if (began && Cta::rank() == 0) lastRound(context).store(channel.flag_);
    if (Cta::all(channel.port_.close() && ok)) return true;
    announceFailure(context.watch, context.endpoints, memory, [&](const Report& report) {
      if (!began) return;
      report.setHeaders<1>(
          context.endpoints, [&](u32 peer) { return channel.local(channel.headerFrom(peer)); },
          [&](u32) { return channel.header(); });
    });
    Cta::sync();
    return false;
  }

  WEFT_FN static Local lastRound(const Context& context) {
    return Local(context.reserved.address + start(context));
  }

  WEFT_FN u32 ranks() const { return context_.size(); }

  // Calls visit(packet) for this thread's packets among the first `packets`, until one fails in its warp.
  template <class Visit>
  WEFT_FN static bool eachPacket(u32 packets, Visit visit) {
    return eachBlock(packets, [&](u32 first, u32 units) {
      bool ok = true;
      Lanes::eachUnit(units, [&](u32, u32 unit) { ok = ok && visit(first + unit); });
      return Warp::all(ok);
    });
  }

  // Sends make(packet) to every rank.
  template <class Make>
  WEFT_FN void broadcast(u32 packets, Make make) {
    eachBlock(packets, [&](u32 first, u32 units) {
      Lanes block;
      block.clear();
      Lanes::eachUnit(units, [&](u32 slot, u32 unit) { block.slots[slot] = make(first + unit); });
      sendToAll(block, first, units);
      return true;
    });
  }

  // As broadcast, to the slots' packets from `at` on, where make(packet, unit) waits and so may fail.
  template <class Make>
  WEFT_FN bool relay(u32 packets, u32 at, Make make) {
    return eachBlock(packets, [&](u32 first, u32 units) {
      Lanes block;
      block.clear();
      bool ok = true;
      Lanes::eachUnit(units, [&](u32 slot, u32 unit) { ok = ok && make(first + unit, block.slots[slot]); });
      if (!Warp::all(ok)) return false;
      sendToAll(block, at + first, units);
      return port_.healthy();
    });
  }

  // Sends make(rank, packet) to each rank. A batch is made before any of it is sent, so its loads overlap.
  template <class Make>
  WEFT_FN void scatter(u32 packets, Make make) {
    eachBlock(packets, [&](u32 first, u32 units) {
      WEFT_NO_UNROLL
      for (u32 base = 0; base < ranks(); base += kBatch) {
        Lanes blocks[kBatch];
        eachOf<kBatch>([&](u32 k) {
          blocks[k].clear();
          Lanes::eachUnit(base + k < ranks() ? units : 0,
                          [&](u32 slot, u32 unit) { blocks[k].slots[slot] = make(base + k, first + unit); });
        });
        eachOf<kBatch>([&](u32 k) {
          if (base + k < ranks()) sendTo(base + k, blocks[k], first, units);
        });
      }
      return true;
    });
  }

  // Due once in a round, after its first sends and before any wait for data that a peer may never send.
  WEFT_FN bool checkHeaders() const {
    if (!port_.healthy()) return false;
    if (!ownsHeaders()) return true;
    const bool agreed = impl::checkHeaders<1>(
        watch(), context_.endpoints, [&](u32 peer) { return local(headerFrom(peer)); },
        [&](u32) { return header(); }, false);
    if constexpr (kReuseNeedsFences) acquireFromPeers();
    return Warp::all(agreed);
  }

  // Calls visit(rank, unit) with one packet of every rank's slot, in rank order. kTogether polls overlap.
  template <u32 kTogether = 8, class Visit>
  WEFT_FN bool receive(u32 packet, Visit visit) const {
    WEFT_NO_UNROLL
    for (u32 base = 0; base < ranks(); base += kTogether) {
      Unit units[kTogether];
      eachOf<kTogether>([&](u32 k) { units[k] = {0, 0, 0, base + k < ranks() ? ~flag_ : flag_}; });
      const auto allArrived = [&] {
        eachOf<kTogether>([&](u32 k) {
          local(mailFrom(base + k, packet)).pollPacketIf(units[k].words[3] != flag_, units[k]);
        });
        u32 differences = 0;
        eachOf<kTogether>([&](u32 k) { differences |= units[k].words[3] ^ flag_; });
        return differences == 0;
      };
      const auto late = [&] {
        u32 rank = kNoRank;
        eachOf<kTogether>([&](u32 k) { rank = units[k].words[3] != flag_ ? lesser(rank, base + k) : rank; });
        return rank;
      };
      if (!watch().await(allArrived, late)) return false;
      eachOf<kTogether>([&](u32 k) {
        if (base + k < ranks()) visit(base + k, units[k]);
      });
    }
    return true;
  }

  template <Op kOp, class T>
  WEFT_FN bool reduce(u32 packet, Unit& result) const {
    Total<kOp, T> total;
    const bool ok = receive(packet, [&](u32 rank, const Unit& unit) { total.add(unit, rank == 0); });
    result = total.result();
    return ok;
  }

 private:
  using Lanes = Block<1>;
  // A staged send waits for its transfer, so a batch would only cost registers and code.
  static constexpr u32 kBatch = WEFT_STAGED ? 1 : 8;
  static constexpr u32 kLineBytes = 128;
  // CFT wants a proxy fence between a poll and a put over it. On mapped both are relaxed accesses by pointer,
  // and the put depends on what the poll returned.
  static constexpr bool kReuseNeedsFences = !WEFT_MAPPED;

  WEFT_FN CtaChannel(const Context& context, Shared memory, CtaCall call, u32 last)
      : context_(context),
        port_(memory + Warp::index() * kPortBytes, context.endpoints, watch()),
        call_(call),
        flag_(last) {}

  // Leaves out the sync that ends the last round.
  template <class T, class Round>
  WEFT_FN bool rounds(u32 perRound, Round& round) {
    WEFT_NO_UNROLL
    for (u32 done = 0;;) {
      flag_ = toFlag(flag_ + 1);
      if (ownsHeaders()) sendHeader();
      bool ok;
      if ((flag_ + 2) % flagPeriod(kRefreshPeriod) < 2) {
        ok = refresh();
      } else {
        const Stretch<T> stretch{done, lesser(call_.count - done, perRound)};
        ok = round(*this, stretch);
        if ((done += stretch.count) == call_.count) return ok;
      }
      if (!Cta::all(ok)) return false;
    }
  }

  WEFT_FN bool refresh() {
    const u32 packets = context_.channels.slotPackets;
    broadcast(packets, [](u32) { return Unit{}; });
    return checkHeaders() &&
           eachPacket(packets, [&](u32 packet) { return receive<1>(packet, [](u32, const Unit&) {}); });
  }

  // The last warp has the least data.
  WEFT_FN static bool ownsHeaders() { return Warp::index() == Warp::count() - 1; }

  // The host may hear of a fault only once the report is there to read.
  WEFT_FN Watch watch() const {
    Watch quiet = context_.watch;
    quiet.hostError = 0;
    return quiet;
  }

  WEFT_FN Unit header() const { return {call_.count, 0, call_.kind, flag_}; }

  WEFT_FN void sendHeader() {
    if constexpr (kReuseNeedsFences) releaseToPeers();
    impl::sendHeader<1>(
        port_, context_.endpoints, [&](u32 peer) { return remote(peer, headerFrom(context_.rank())); },
        [&](u32) { return header(); });
  }

  WEFT_FN void sendToAll(Lanes& block, u32 first, u32 units) {
    flag(block, units);
    port_.sendingPackets(block, units, [&] {
      WEFT_NO_UNROLL
      for (u32 i = 0; i < ranks() - 1; ++i)
        port_.sendPackets(remote(nthPeer(context_.endpoints, i), mailFrom(context_.rank(), first)), block,
                          units);
    });
    keep(block, first, units);
  }

  WEFT_FN void sendTo(u32 rank, Lanes& block, u32 first, u32 units) {
    flag(block, units);
    if (rank == context_.rank()) return keep(block, first, units);
    port_.sendingPackets(block, units, [&] {
      port_.sendPackets(remote(rank, mailFrom(context_.rank(), first)), block, units);
    });
  }

  WEFT_FN void flag(Lanes& block, u32 units) const {
    Lanes::eachSlot(units, [&](u32 slot) { block.slots[slot].words[3] = flag_; });
  }

  // A rank has a slot for itself, so that no load hook runs twice. Not all hardware lets it put there.
  WEFT_FN void keep(const Lanes& block, u32 first, u32 units) const {
    Lanes::eachUnit(units, [&](u32 slot, u32 unit) {
      local(mailFrom(context_.rank(), first + unit)).postUnit(block.slots[slot]);
    });
  }

  template <class Visit>
  WEFT_FN static bool eachBlock(u32 packets, Visit visit) {
    WEFT_NO_UNROLL
    for (u32 first = Warp::index() * Lanes::kUnits; first < packets; first += Warp::count() * Lanes::kUnits) {
      if (!visit(first, lesser(packets - first, Lanes::kUnits))) return false;
    }
    return true;
  }

  template <u32 kCount, class Visit>
  WEFT_FN static void eachOf(Visit visit) {
    WEFT_UNROLL
    for (u32 k = 0; k < kCount; ++k) visit(k);
  }

  // Offsets in the reservation, which is smaller than 4 GiB.
  WEFT_FN static u32 start(const Context& context) {
    return context.channels.start + Cta::index() * context.channels.bytes;
  }

  WEFT_FN u32 headerFrom(u32 sender) const {
    return start(context_) + kLineBytes + (flag_ % 2 * ranks() + sender) * kUnitBytes;
  }

  // The slots fill the channel's end.
  WEFT_FN u32 mailFrom(u32 sender, u32 packet) const {
    const Channels& channels = context_.channels;
    const u32 slotsLeft = (2 - flag_ % 2) * ranks() - sender;
    return start(context_) + channels.bytes + (packet - slotsLeft * channels.slotPackets) * kUnitBytes;
  }

  WEFT_FN Local local(u32 at) const { return Local(context_.reserved.address + at); }
  WEFT_FN Remote remote(u32 peer, u32 at) const {
    return context_.endpoints.at(peer, context_.reserved.offset + at);
  }

  const Context& context_;
  Port port_;
  CtaCall call_;
  u32 flag_;
};

}  // namespace weft::impl
