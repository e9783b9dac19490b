// The one-shot and two-shot plans under the packet protocol, specialised for up to eight ranks and one
// round. A small call is over in about the time it takes to read a program, so this reads none.
//
// It sends exactly the packets that Packets would for the same plan, so each rank picks between the
// two on its own, and the tests hold it to the plan by mixing them in one call. It needs buffers and
// slices that are whole, aligned 32-bit words.
#pragma once

#include "src/frame/execute.cuh"
#include "src/protocols/fusion.cuh"
#include "src/reduce/reducers.cuh"

namespace weft::kernels {

// What is sent first, and what becomes of it.
enum class Shape {
  kOneShot,  // the whole input to all; each reduces it
  kTwoShot,  // a slice to each; each reduces one and sends it to all
  kScatter,  // a slice to each; each reduces one
  kGather,   // the whole input to all; each keeps them side by side
};

constexpr u32 kPayload = 12, kBlockPayload = Block<1>::kUnits * kPayload;

// Says which bytes of the message a block of this channel's piece of a slice holds.
template <Shape kShape>
class EvenCut {
 public:
  WEFT_FN explicit EvenCut(const weft_args& args) : args_(args), start_(Cta::index() * args.piece_bytes) {}

  // Of this channel's piece of a full slice.
  WEFT_FN u32 length() const {
    return lesser(args_.piece_bytes, static_cast<u32>(args_.slice_bytes) - start_);
  }

  // It is not positive past the slice's end. Only an AllReduce's slices differ.
  WEFT_FN i32 bytesOf(u32 slice, u32 block) const {
    const i32 bytes = lesser<i32>(length() - block * kBlockPayload, kBlockPayload);
    if constexpr (kShape == Shape::kScatter || kShape == Shape::kGather) return bytes;
    return lesser<i32>(bytes, static_cast<u32>(args_.message_bytes) - offsetOf(slice, block));
  }

  WEFT_FN u32 offsetOf(u32 slice, u32 block) const {
    return slice * static_cast<u32>(args_.slice_bytes) + (start_ + block * kBlockPayload);
  }

 private:
  const weft_args& args_;
  u32 start_;
};

// For up to kRanks ranks. Every loop over them is unrolled and free of branches: an absent rank, or
// this one, only switches instructions off.
template <Shape kShape, class Reducer, class Fusion, class Cut, u32 kRanks>
class ExchangeAmong {
 public:
  using Lanes = Block<1>;
  static constexpr bool kScatters = kShape == Shape::kTwoShot || kShape == Shape::kScatter;
  // The input that a warp sends first.
  using Outgoing = Lanes[kScatters ? WEFT_EXCHANGE_RANKS : 1];

  WEFT_FN explicit ExchangeAmong(const weft_args& args) : args_(args) {}

  WEFT_FN void load(Outgoing& outgoing, u32 block) const {
    if constexpr (kScatters) {
      eachRank([&](u32 owner) {
        loadBlock(outgoing[owner], args_.input, owner, block, isPeer(owner) ? bytesFrom(owner, block) : 0);
      });
    } else {
      loadBlock(outgoing[0], args_.input, 0, block, bytesFrom(0, block));
    }
  }

  // outgoing holds the warp's first block.
  WEFT_FN bool run(Channel& channel, Outgoing& outgoing) const {
    eachBlock([&](u32 block) {
      if (block != Warp::index()) load(outgoing, block);
      sendFirst(channel, outgoing, block);
      return true;
    });
    if (!channel.port.healthy()) return false;
    if (channel.ownsHeaders() && !Warp::all(channel.checkHeaders())) return false;  // redundant: vote
    if (kShape != Shape::kGather && !eachBlock([&](u32 block) { return reduce(channel, block); }))
      return false;
    if (kShape == Shape::kOneShot || kShape == Shape::kScatter) return true;
    return channel.port.healthy() && eachBlock([&](u32 block) { return collect(channel, block); });
  }

 private:
  WEFT_FN bool isPeer(u32 rank) const { return (rank != args_.rank) & (rank < args_.ranks); }
  WEFT_FN static u32 packetsIn(i32 bytes) {
    return (static_cast<u32>(bytes > 0 ? bytes : 0) + kPayload - 1) / kPayload;
  }
  WEFT_FN static bool reaches(i32 bytes, u32 unit, u32 word) {
    return static_cast<i32>(unit * kPayload + 4 * word) < bytes;
  }

  // Follows a packet from every peer. Early CTAs double up on multiprocessors, which costs a call that keeps
  // them busy more than it saves.
  WEFT_FN void admitNextIfLight() const {
    if (args_.piece_bytes < (WEFT_MAX_THREADS / kWarpThreads - 1) * kBlockPayload) Grid::admitNext();
  }

  template <class Visit>
  WEFT_FN static void eachRank(Visit visit) {
    WEFT_UNROLL
    for (u32 rank = 0; rank < kRanks; ++rank) visit(rank);
  }

  template <class Visit>
  WEFT_FN bool eachBlock(Visit visit) const {
    const u32 length = EvenCut<kShape>(args_).length();
    WEFT_NO_UNROLL
    for (u32 block = Warp::index(); block * kBlockPayload < length; block += Warp::count()) {
      if (!visit(block)) return false;
    }
    return true;
  }

  WEFT_FN i32 bytesFrom(u32 slice, u32 block) const { return Cut(args_).bytesOf(slice, block); }
  WEFT_FN u32 offsetOf(u32 slice, u32 block) const { return Cut(args_).offsetOf(slice, block); }

  WEFT_FN void loadBlock(Lanes& into, u64 buffer, u32 slice, u32 block, i32 bytes) const {
    Lanes::eachUnit(Lanes::kUnits, [&](u32 slot, u32 unit) {
      const Local from = Local(buffer) + (offsetOf(slice, block) + unit * kPayload);
      into.slots[slot] = {};
      WEFT_UNROLL
      for (u32 word = 0; word < 3; ++word) {
        if (reaches(bytes, unit, word)) into.slots[slot].words[word] = (from + 4 * word).template load<u32>();
      }
    });
  }

  WEFT_FN void store(const Unit& packet, u32 slice, u32 block, u32 unit, i32 bytes) const {
    const Local to = Local(args_.output) + (offsetOf(slice, block) + unit * kPayload);
    WEFT_UNROLL
    for (u32 word = 0; word < 3; ++word) {
      if (reaches(bytes, unit, word)) (to + 4 * word).store(packet.words[word]);
    }
  }

  WEFT_FN void storeBlock(const Lanes& from, u32 slice, u32 block, i32 bytes) const {
    Lanes::eachUnit(Lanes::kUnits,
                    [&](u32 slot, u32 unit) { store(from.slots[slot], slice, block, unit, bytes); });
  }

  WEFT_FN void sendFirst(Channel& channel, Outgoing& outgoing, u32 block) const {
    if constexpr (kScatters) {
      eachRank([&](u32 owner) {
        const u32 packets = isPeer(owner) ? packetsIn(bytesFrom(owner, block)) : 0;
        sending(channel, outgoing[owner], packets,
                [&] { send(channel, outgoing[owner], packets, 0, owner, block); });
      });
    } else {
      sendToAll(channel, outgoing[0], packetsIn(bytesFrom(0, block)), 0, block);
      if constexpr (kShape == Shape::kGather) storeBlock(outgoing[0], args_.rank, block, bytesFrom(0, block));
    }
  }

  WEFT_FN bool reduce(Channel& channel, u32 block) const {
    const u32 slice = kScatters ? args_.rank : 0;
    const i32 bytes = bytesFrom(slice, block);
    const Reducer reducer(args_);
    Lanes result;
    [[maybe_unused]] Lanes output;
    loadBlock(result, args_.input, slice, block, bytes);
    if constexpr (Fusion::kAddsOutput) loadBlock(output, args_.output, slice, block, bytes);
    bool arrived = true;
    Lanes::eachUnit(packetsIn(bytes), [&](u32 slot, u32 unit) {
      Unit packets[kRanks];
      arrived =
          arrived && receive(channel, packets, 0, block, unit, [&](u32 sender) { return isPeer(sender); });
      eachRank(
          [&](u32 sender) { packets[sender] = sender == args_.rank ? result.slots[slot] : packets[sender]; });
      auto state = reducer.start();
      reducer.fold(state, packets, args_.ranks, 0);
      if constexpr (Fusion::kAddsOutput) addTerm(reducer, state, output.slots[slot]);
      result.slots[slot] = reducer.result(state);
    });
    if (!Warp::all(arrived)) return false;  // redundant: vote
    if (bytes > 0) admitNextIfLight();
    if constexpr (kShape == Shape::kTwoShot)
      sendToAll(channel, result, packetsIn(bytes), args_.ranks - 1, block);
    storeBlock(result, kShape == Shape::kTwoShot ? slice : 0, block, bytes);
    if (bytes > 0) Fusion(args_).summed(channel, result, packetsIn(bytes), slice, block);
    return true;
  }

  WEFT_FN bool collect(Channel& channel, u32 block) const {
    const u32 firstSlot = kShape == Shape::kTwoShot ? args_.ranks - 1 : 0;
    const auto bytesOf = [&](u32 owner) { return isPeer(owner) ? bytesFrom(owner, block) : 0; };
    bool arrived = true;
    Lanes::eachUnit(Lanes::kUnits, [&](u32, u32 unit) {
      Unit packets[kRanks];
      arrived = arrived && receive(channel, packets, firstSlot, block, unit,
                                   [&](u32 owner) { return reaches(bytesOf(owner), unit, 0); });
      if (kShape == Shape::kGather && arrived && unit == 0) admitNextIfLight();
      if (arrived) eachRank([&](u32 owner) { store(packets[owner], owner, block, unit, bytesOf(owner)); });
    });
    return Warp::all(arrived);  // redundant: vote
  }

  // A receiver's slots for one exchange are in the senders' order, from firstSlot on.
  WEFT_FN u32 mailbox(const Channel& channel, u32 firstSlot, u32 sender, u32 receiver, u32 block) const {
    const u32 first = args_.mail + channel.parity() * args_.mail_half +
                      (Cta::index() * args_.slots + firstSlot) * args_.slot_bytes + block * Lanes::kBytes;
    return first + (sender - (sender > receiver)) * args_.slot_bytes;
  }

  template <class Calls>
  WEFT_FN static void sending(Channel& channel, Lanes& block, u32 packets, Calls calls) {
    Lanes::eachSlot(packets, [&](u32 slot) { block.slots[slot].words[3] = channel.packetFlag(0); });
    channel.port.sendingPackets(block, packets, calls);
  }

  WEFT_FN void send(Channel& channel, const Lanes& staged, u32 packets, u32 firstSlot, u32 receiver,
                    u32 block) const {
    channel.port.sendPackets(channel.at(receiver, mailbox(channel, firstSlot, args_.rank, receiver, block)),
                             staged, packets);
  }

  WEFT_FN void sendToAll(Channel& channel, Lanes& data, u32 packets, u32 firstSlot, u32 block) const {
    sending(channel, data, packets, [&] {
      eachRank([&](u32 receiver) {
        send(channel, data, isPeer(receiver) ? packets : 0, firstSlot, receiver, block);
      });
    });
  }

  // Polls for a packet from every rank that sends(rank) one, all at once.
  template <class Sends>
  WEFT_FN bool receive(const Channel& channel, Unit (&packets)[kRanks], u32 firstSlot, u32 block, u32 unit,
                       Sends sends) const {
    const u32 flag = channel.packetFlag(0);
    eachRank([&](u32 sender) { packets[sender] = {0, 0, 0, sends(sender) ? 0 : flag}; });
    const auto allArrived = [&] {
      eachRank([&](u32 sender) {
        const Local at =
            Local(args_.home) + (mailbox(channel, firstSlot, sender, args_.rank, block) + unit * kUnitBytes);
        at.pollPacketIf(packets[sender].words[3] != flag, packets[sender]);
      });
      return allCarry(packets, flag);
    };
    return channel.watch().await(allArrived, [&] { return firstLate(packets, flag); });
  }

  const weft_args& args_;
};

// It moves whole words of the wire's type, so a Fusion cannot convert the input or the output.
template <Shape kShape, class Reducer, class Fusion = Unfused, class Cut = EvenCut<kShape>>
class Exchange : public DefaultBody {
 public:
  WEFT_FN explicit Exchange(const weft_args& args) : args_(args) {}

  // Reads the first block while the call is being admitted.
  WEFT_FN void begin() { Among<WEFT_EXCHANGE_RANKS>(args_).load(outgoing_, Warp::index()); }

  WEFT_FN bool run(Channel& channel) {
    if (args_.ranks <= 2) return Among<2>(args_).run(channel, outgoing_);
    if (args_.ranks <= 4) return Among<4>(args_).run(channel, outgoing_);
    return Among<WEFT_EXCHANGE_RANKS>(args_).run(channel, outgoing_);
  }

 private:
  template <u32 kRanks>
  using Among = ExchangeAmong<kShape, Reducer, Fusion, Cut, kRanks>;

  const weft_args& args_;
  typename Among<WEFT_EXCHANGE_RANKS>::Outgoing outgoing_;
};

}  // namespace weft::kernels
