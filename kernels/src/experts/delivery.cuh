// What dispatch and combine share: a send half that puts into the peers' inboxes and waits for nothing, and a
// receive half that waits for all that was put into this rank's.
//
// Each half hears from every rank, and the two calls alternate. So a rank that sends has heard that every
// peer is done with what it sent a step ago, and one inbox needs no barrier and no credits.
//
// A whole call with many rows lends them instead: receivers read them from the sender's buffer, which spares
// a copy. A rank can always lend to itself. If one lends to its peers, the call ends with a barrier.
#pragma once

#include "src/experts/share.cuh"
#include "src/experts/source.cuh"
#include "src/reduce/float_sum.cuh"

namespace weft::kernels {

// Offsets in weft_router_state. NVRTC has no offsetof.
constexpr u32 kTokensAt = 24, kRowsAt = 32;
#if WEFT_CPU
static_assert(kTokensAt == __builtin_offsetof(weft_router_state, tokens));
static_assert(kRowsAt == __builtin_offsetof(weft_router_state, rows));
#endif

class Delivery : public DefaultBody {
 public:
  using Args = weft_expert_args;

  struct Link : Channel {
    using Channel::Channel;

    // The body opens the call after its syncs, which would otherwise wait for the header's submit.
    WEFT_FN void open(u64) {}

    WEFT_FN void describe(const impl::Report& report, const Sequencer::Ticket& ticket) const {
      if (takesNumber(args)) Channel::describe(report, ticket);
    }
  };

  // A send half waits for no header, so it may not be a call of the whole team.
  WEFT_FN static bool takesNumber(const weft_args& args) {
    return reinterpret_cast<const Args&>(args).halves & WEFT_RECEIVE_HALF;
  }

 protected:
  static constexpr u32 kChunkDepth = 4;
  using Chunk = Block<kChunkDepth>;
  static constexpr u32 kNoRoute = ~0u;
  // The first table has two runs of so many words, and then the copy of the state.
  static constexpr u32 kRankWords = WEFT_MAX_RANKS + 4;

  // The end of a weft_router_state.
  struct alignas(u64) Step {
    u32 tokens, away, rows, extent;
  };

  // `call` is 0 for dispatch and 1 for combine.
  WEFT_FN Delivery(const weft_args& args, u32 call)
      : args_(reinterpret_cast<const Args&>(args)), router_(args_.router), call_(call) {}

  // One thread reads the state for its CTA. It has no other load to wait for, as the last warp has.
  WEFT_FN static bool readsState() { return Cta::rank() == Cta::size() / 2; }
  WEFT_FN static Shared copyOfState(u32 at) { return Table(0).at(2 * kRankWords) + at; }

  WEFT_FN void beginDelivery() const {
    eachOfCta(ranks() + 3, [](u32 i) { sentBytes().set(i, 0); });
    if (!readsState()) return;
    const Local state(router_.state);
    const u64 halves = state.load<u64>(), counted = (state + countedAt()).load<u64>();
    if (call_ == 1) copyOfState(kTokensAt).store((state + kTokensAt).load<Step>());
    copyOfState(0).store(halves);
    copyOfState(countedAt()).store(counted);
  }

  WEFT_FN u32 ranks() const { return args_.common.ranks; }
  WEFT_FN bool sends() const { return args_.halves & WEFT_SEND_HALF; }
  WEFT_FN bool receives() const { return args_.halves & WEFT_RECEIVE_HALF; }
  WEFT_FN Local inbox(u64 at) const { return Local(router_.inbox) + at; }

  WEFT_FN static u32 chunksIn(u32 bytes) { return (bytes + Chunk::kBytes - 1) / Chunk::kBytes; }
  WEFT_FN static u32 unitsOf(u32 chunk, u32 bytes) {
    return lesser(bytes - chunk * Chunk::kBytes, Chunk::kBytes) / kUnitBytes;
  }

  // A row that came with the dispatch, and the route of its choice.
  struct alignas(u64) Origin {
    u32 row, to;
  };

  WEFT_FN Local originAt(u32 item) const { return Local(router_.origins) + u64{item} * sizeof(Origin); }

  // A message and its copy in the outbox start with their notes.
  WEFT_FN static weft_note noteOf(Local message, u32 k) {
    return bitCast<weft_note>((message + k * sizeof(weft_note)).load<Unit>());
  }

  WEFT_FN u32 ownerOf(u32 expert) const { return expert * router_.local_reciprocal >> WEFT_EXPERTS_SHIFT; }

  WEFT_FN static u32 route(u32 rank, u32 place) { return rank << WEFT_ROUTE_SHIFT | place; }
  WEFT_FN static u32 rankOf(u32 route) { return route >> WEFT_ROUTE_SHIFT; }
  WEFT_FN static u32 placeOf(u32 route) { return route % (1u << WEFT_ROUTE_SHIFT); }

  // What this CTA has put, by receiver. The words after those add up the messages that peers announce, a
  // dispatch's choices on other ranks, and the peers that lend.
  //
  // A row that is lent counts as put, so a receiver awaits the same total. That needs emulated counting.
  WEFT_FN static Table sentBytes() { return Table(0); }

  // The CTA calls it before it sends so many rows, which lie in `data`.
  WEFT_FN void decideLending(u64 data, u32 rows) {
    lends_ = receives() && rows >= args_.lends_from;
    if (Cta::rank() == 0 && lends_) Frame::places(args_.common.rank).store(data);
  }

  WEFT_FN bool lendsToPeers() const { return lends_ && args_.lent != 0; }
  WEFT_FN bool lendsTo(u32 rank) const { return rank == args_.common.rank ? lends_ : lendsToPeers(); }

  // After awaitInbox: the start of the rows that a rank has lent, if it has, and whether any peer has.
  WEFT_FN Source lentBy(u32 rank) const {
    return Source(rank != args_.common.rank || lends_ ? Frame::places(rank).load<u64>() : 0);
  }
  WEFT_FN bool peersLend() const { return sentBytes().get(ranks() + 2) != 0; }

  // Every thread of the CTA comes to the same answer.
  WEFT_FN bool require(bool holds, Fault fault, u32 detail) const {
    return holds || (Cta::rank() == 0 && watchOf(args_.common).fail(fault, detail));
  }

  WEFT_FN bool isInTurn() const {
    return require(halvesRun() % 4 == 2 * call_ + !sends(), Fault::kOutOfTurn, halvesRun() % 4);
  }

  // It is one of a Port's calls, for the chunk that is being sent.
  template <u32 kDepth>
  WEFT_FN void put(Port& port, u32 rank, u64 at, const Block<kDepth>& chunk, u32 units) const {
    if (rank == args_.common.rank) return chunk.store(inbox(at), units);
    if (!isCounted()) return port.send(placeAt(rank, at), chunk, units);
    port.sendCounted(placeAt(rank, at), router_.offset + counterAt(), chunk, units);
  }

  // The CTA calls it just before its puts. Each peer gets a packet with messages(peer): at once where bytes
  // are counted, and otherwise after them all.
  template <class Messages>
  WEFT_FN void beginSending(Channel& channel, Messages messages) const {
    if (receives()) channel.open(callNumber());
    if (Cta::index() != Cta::count() - 1) return;
    // A submit holds its warp for a round trip, and the last warps are the least likely to have data.
    constexpr u32 kBatch = Block<1>::kUnits;
    WEFT_NO_UNROLL
    for (u32 first = (Warp::count() - 1 - Warp::index()) * kBatch; first + 1 < ranks();
         first += Warp::count() * kBatch) {
      releaseEarlierKernels();  // redundant: kernelEnd
      if (isCounted()) announce(channel.port, first, lesser(ranks() - 1 - first, kBatch), messages);
    }
  }

  template <class Messages>
  WEFT_FN bool endSending(Port& port, Messages messages) {
    if (!Cta::all(port.healthy())) return false;
    if (Warp::index() != 0) return true;
    if (isCounted()) {
      port.settleCounts(
          ranks() - 1, [&](u32 i) { return placeAt(nthPeer(i), counterAt()); },
          [&](u32 i) { return sentBytes().get(nthPeer(i)); });
    } else {
      releaseTransfers();  // redundant: otherFence
    }
    // Over mapped memory that fence has released the stores to the rank's own inbox too.
    if (!WEFT_AS_MAPPED) fenceOwnThreads<Order::kRelease>();
    const bool last = Warp::rank() == 0 && arrive();
    if (isCounted()) return true;
    if (last) acquireTransfers();  // redundant: otherFence
    if (Warp::all(!last)) return true;
    releaseTransfers();
    announce(port, 0, ranks() - 1, messages);
    return true;
  }

  // The CTA waits for `bytes` from the peers, and for messageBytes more for each message that they announce.
  WEFT_FN bool awaitInbox(Channel& channel, u64 bytes, u32 messageBytes) {
    if (!sends()) channel.open(callNumber());
    if (!sends() && Cta::rank() == 0) {
      fenceOwnThreads<Order::kRelease>();
      arrive();
    }
    bool ok = !channel.ownsHeaders() || channel.checkHeaders();
    WEFT_NO_UNROLL
    for (u32 i = Cta::size() - 1 - Cta::rank(); ok && i + 1 < ranks(); i += Cta::size())
      ok = awaitPacket(nthPeer(i));
    if (!Cta::all(ok)) return false;
    return Cta::all(Cta::rank() != 0 || awaitBytes(bytes + u64{sentBytes().get(ranks())} * messageBytes));
  }

  // The CTA ends a receive half with it. A lender's caller may overwrite the rows as soon as the call ends.
  WEFT_FN bool awaitReaders(Channel& channel) const {
    if (!lendsToPeers() && !peersLend()) return true;
    if (!Cta::all(channel.port.healthy())) return false;
    channel.signalGets(ranks() - 1, [&](u32 i) { return channel.signalTo(WEFT_DONE_AT, nthPeer(i)); });
    // What was read from a peer that has failed may be its caller's next data.
    if (Cta::rank() == Cta::size() - 1 && !channel.watch().peersAlive()) return false;
    if (Cta::index() != 0) return true;
    WEFT_NO_UNROLL
    for (u32 i = Cta::size() - 1 - Cta::rank(); i + 1 < ranks(); i += Cta::size()) {
      if (!channel.awaitSignal(WEFT_DONE_AT, nthPeer(i), 0, 0)) return false;
      acquireTransfers();  // redundant: kernelEnd
    }
    return true;
  }

  WEFT_FN Remote placeAt(u32 rank, u64 at) const {
    return endpointsOf(args_.common).at(rank, router_.offset + at);
  }

  const Args& args_;
  const weft_router& router_;

 private:
  WEFT_FN bool isCounted() const { return args_.common.flags & WEFT_COUNTED; }
  WEFT_FN u32 nthPeer(u32 i) const { return impl::nthPeer(endpointsOf(args_.common), i); }
  WEFT_FN u32 flag() const { return impl::toFlag(static_cast<u32>(halvesRun() / 2) | 1); }
  WEFT_FN static u64 halvesRun() { return copyOfState(0).load<u64>(); }
  WEFT_FN u32 countedAt() const { return (1 + call_) * sizeof(u64); }
  WEFT_FN u32 counterAt() const { return call_ * WEFT_COUNTER_BYTES; }
  WEFT_FN u32 packetAt(u32 sender) const {
    return 2 * WEFT_COUNTER_BYTES + (call_ * ranks() + sender) * kUnitBytes;
  }

  template <class Messages>
  WEFT_FN void announce(Port& port, u32 first, u32 count, Messages messages) const {
    const u64 lent = lends_ ? args_.lent : 0;
    port.scatterPackets(
        count, [&](u32 i) { return placeAt(nthPeer(first + i), packetAt(args_.common.rank)); },
        [&](u32 i) {
          return Unit{messages(nthPeer(first + i)), static_cast<u32>(lent), static_cast<u32>(lent >> 32),
                      flag()};
        });
  }

  // The first thread of each CTA calls it after a release. All have read the state when the last moves it on.
  WEFT_FN bool arrive() {
    const u64 arrived = arriveAt(args_.common, kArrivalsAt);
    meeting_ = (arrived - 1) / kMeeting;
    if (arrived % kMeeting != 0) return false;
    fenceOwnThreads<Order::kAcquire>();
    Local(router_.state).store(halvesRun() + sends() + receives());
    return true;
  }

  WEFT_FN bool awaitPacket(u32 peer) const {
    Unit packet;
    const auto isHere = [&] { return (packet = inbox(packetAt(peer)).pollUnit()).words[3] == flag(); };
    if (!watchOf(args_.common).await(isHere, [&] { return peer; })) return false;
    sentBytes().add(ranks(), packet.words[0]);
    if (!isCounted()) acquireTransfers();  // redundant: otherFence
    const u64 lent = u64{packet.words[2]} << 32 | packet.words[1];
    Frame::places(peer).store(lent == 0 ? 0 : Source(endpointsOf(args_.common).at(peer, lent)).bits());
    if (lent == 0) return true;
    sentBytes().add(ranks() + 2, 1);
    acquireFromPeers();  // redundant: kernelEnd
    return true;
  }

  // It also waits for the rank's own CTAs, whose stores no counter sees.
  WEFT_FN bool awaitBytes(u64 bytes) const {
    const u64 total = copyOfState(countedAt()).load<u64>() + (isCounted() ? bytes : 0);
    const auto isHere = [&] {
      const u64 counted = inbox(counterAt()).poll(), arrived = Local(args_.common.state + kArrivalsAt).poll();
      return (static_cast<i64>(counted - total) >= 0) & (arrived / kMeeting != meeting_);
    };
    if (!watchOf(args_.common).await(isHere, [] { return kNoRank; })) return false;
    acquireTransfers();
    if (!WEFT_AS_MAPPED) {
      fenceOwnThreads<Order::kAcquire>();  // redundant: otherFence
      acquireFromPeers();                  // redundant: kernelEnd
    }
    if (Cta::index() == 0) (Local(router_.state) + countedAt()).store(total);
    return true;
  }

  u32 call_;
  bool lends_ = false;
  u64 meeting_ = 0;
};

}  // namespace weft::kernels
