// Sends to one rank and receives from another, or does either alone. Each CTA is a channel of both
// transfers, and takes turns: one thread waits until either can move a tile, and then all move those
// that can. So neither direction ever waits for the other.
#pragma once

#include "src/calls/sendrecv_side.cuh"

namespace weft::kernels {

// The Link of a Send, Recv or SendRecv, which carries out its transfers too.
class Transfers {
 public:
  static constexpr bool kNumbered = false;

  // Its headers depend on the numbers that admit takes.
  struct Early {
    WEFT_FN static void prepare(const weft_args&) {}
    WEFT_FN static void send(const weft_args&, Sequencer::Ticket) {}
  };

  // Only a launch that is alone may take numbers and tiles.
  WEFT_FN static Sequencer::Ticket admit(const weft_args& common, const Sequencer::Entry& entry) {
    Sequencer::Ticket ticket = Sequencer::admit(common, entry, kNumbered);
    if (ticket.status != Sequencer::Ticket::kAdmitted) return ticket;
    // A closed rank has no scratch space, so this comes after the sequencer. It is in flight with the
    // tickets.
    const Watch watch = watchOf(common);
    const bool aborted = Local(watch.peerAbort).pollUnit().words[3] != 0;
    const Shared frame = Shared::base();
    const SideStart sending = Sending(argsOf(common), frame + kSendingAt).begin();
    const SideStart receiving = Receiving(argsOf(common), frame + kReceivingAt).begin();
    (frame + kSendingAt).store(sending);
    (frame + kReceivingAt).store(receiving);
    if (aborted && !watch.peersAlive()) ticket.status = Sequencer::Ticket::kFailedNow;
    return ticket;
  }

  WEFT_FN Transfers(const weft_args& common, u32, bool)
      : port(Shared::base() + WEFT_PORTS_AT + Warp::index() * kPortBytes, endpointsOf(common),
             watchOf(common)),
        args_(argsOf(common)),
        sending_(args_, Shared::base() + kSendingAt),
        receiving_(args_, Shared::base() + kReceivingAt) {}

  Port port;

  WEFT_FN void open(u64) {
    sending_.sendHeader(port);
    receiving_.sendHeader(port);
  }

  WEFT_FN void describe(const impl::Report& report, const Sequencer::Ticket& ticket) const {
    if (Cta::rank() != 0 || ticket.status != Sequencer::Ticket::kAdmitted) return;
    sending_.describe(report);
    receiving_.describe(report);
  }

  WEFT_FN bool run() {
    if (!sending_.hasPeer() && !receiving_.hasPeer()) {
      copy();
      return true;
    }
    WEFT_NO_UNROLL
    for (;;) {
      if (leads()) (Shared::base() + kTurnAt).store(awaitTurn());
      Cta::sync();
      const Turn turn = (Shared::base() + kTurnAt).load<Turn>();
      if (turn.failed || turn.ends()) return !turn.failed;
      const bool sends = turn.sending == SideState::kReady, receives = turn.receiving == SideState::kReady;
      if (sends) send();
      if (receives) receive();
      if (!Cta::all(port.healthy())) return false;
      if (sends && Sending::signals()) {
        releaseTransfers();
        sending_.signalProgress(port);
      }
      if (receives && Receiving::signals()) {
        releaseToPeers();
        receiving_.signalProgress(port);
      }
    }
  }

 private:
  using Sending = Side<WEFT_SENDING>;
  using Receiving = Side<WEFT_RECEIVING>;

  struct alignas(4) Turn {
    SideState sending, receiving;
    bool failed;

    WEFT_FN bool either(SideState state) const { return sending == state || receiving == state; }
    WEFT_FN bool ends() const { return sending == SideState::kEnded && receiving == SideState::kEnded; }
  };

  // Offsets in shared memory.
  static constexpr u32 kSendingAt = WEFT_FRAME_BYTES, kReceivingAt = kSendingAt + sizeof(SideStart),
                       kTurnAt = kReceivingAt + sizeof(SideStart);

  WEFT_FN static const weft_sendrecv_args& argsOf(const weft_args& common) {
    return reinterpret_cast<const weft_sendrecv_args&>(common);
  }

  // This thread does the waiting. In a wide CTA its warp signals for neither side.
  WEFT_FN static bool leads() { return Cta::rank() == Cta::size() / 2; }

  WEFT_FN Watch watch() const { return watchOf(args_.common); }

  WEFT_FN Turn awaitTurn() const {
    Turn turn{};
    const auto decided = [&] {
      const auto ofReceiver = sending_.poll();
      const auto ofSender = receiving_.poll();
      turn = {sending_.judge(ofReceiver), receiving_.judge(ofSender), false};
      return turn.either(SideState::kReady) || turn.either(SideState::kDisagreed) || turn.ends();
    };
    const auto awaited = [&] {
      return turn.receiving == SideState::kWaiting ? receiving_.spec().peer : sending_.spec().peer;
    };
    const bool ok = watch().await(decided, awaited) &&
                    (!turn.either(SideState::kDisagreed) || watch().fail(Fault::kMismatch, kNoRank));
    turn.failed = !ok;
    if (turn.sending == SideState::kReady) acquireFromPeers();
    if (turn.receiving == SideState::kReady) acquireTransfers();
    return turn;
  }

  // Slots are aligned and padded, so only the caller's buffers can be ragged.
  WEFT_FN void send() {
    const SideTile tile = sending_.tile();
    const Local from = Local(sending_.spec().buffer) + tile.offset;
    const Remote to = endpointsOf(args_.common).at(sending_.spec().peer, sending_.slot());
    eachBlock(from.address(), tile.bytes, [&](auto& block, u32 at, u32 bytes) {
      const u32 units = unitsIn(bytes);
      load(block, from + at, bytes);
      port.sending(block, units, [&] { port.send(to + at, block, units); });
    });
    sending_.advance();
  }

  WEFT_FN void receive() {
    const SideTile tile = receiving_.tile();
    const Local from = Local(args_.common.home) + receiving_.slot();
    const Local to = Local(receiving_.spec().buffer) + tile.offset;
    eachBlock(to.address(), tile.bytes, [&](auto& block, u32 at, u32 bytes) {
      block.load(from + at, unitsIn(bytes));
      store(block, to + at, bytes);
    });
    receiving_.advance();
  }

  WEFT_FN void copy() {
    WEFT_NO_UNROLL
    for (; sending_.hasTiles(); sending_.advance()) {
      const SideTile tile = sending_.tile();
      const Local from = Local(sending_.spec().buffer) + tile.offset;
      const Local to = Local(receiving_.spec().buffer) + tile.offset;
      eachBlock(from.address() | to.address(), tile.bytes, [&](auto& block, u32 at, u32 bytes) {
        load(block, from + at, bytes);
        store(block, to + at, bytes);
      });
    }
  }

  // Deep blocks take the whole units of an aligned tile, and ragged ones take the rest.
  using Deep = Block<kPortDepth>;
  using Ragged = Block<1>;

  WEFT_FN static void load(Deep& block, Local from, u32 bytes) { block.load(from, bytes / kUnitBytes); }
  WEFT_FN static void load(Ragged& block, Local from, u32 bytes) { block.loadBytes(from, bytes); }
  WEFT_FN static void store(const Deep& block, Local to, u32 bytes) { block.store(to, bytes / kUnitBytes); }
  WEFT_FN static void store(const Ragged& block, Local to, u32 bytes) { block.storeBytes(to, bytes); }

  // Deals a tile out to the warps, as calls of move(block, offset, bytes).
  template <class Move>
  WEFT_FN static void eachBlock(u64 address, u32 bytes, Move move) {
    const u32 whole = address % kUnitBytes == 0 ? bytes - bytes % kUnitBytes : 0;
    deal<Deep>(0, whole, move);
    deal<Ragged>(whole, bytes, move);
  }

  template <class Lanes, class Move>
  WEFT_FN static void deal(u32 from, u32 to, Move move) {
    WEFT_NO_UNROLL
    for (u32 at = from + Warp::index() * Lanes::kBytes; at < to; at += Warp::count() * Lanes::kBytes) {
      Lanes block;
      block.clear();
      move(block, at, lesser(to - at, Lanes::kBytes));
    }
  }

  const weft_sendrecv_args& args_;
  Sending sending_;
  Receiving receiving_;
};

struct SendRecv : DefaultBody {
  using Args = weft_sendrecv_args;
  using Link = Transfers;

  WEFT_FN explicit SendRecv(const weft_args&) {}
  WEFT_FN static bool run(Transfers& transfers) { return transfers.run(); }
};

}  // namespace weft::kernels
