// The one-shot and two-shot plans under the packet protocol, written out for up to eight ranks and one
// round. A small call is over in about the time it takes to read a program, so this reads none.
//
// It sends exactly the packets that Packets would for the same plan, so each rank picks between the
// two on its own, and the tests hold it to the plan by mixing them in one call. It needs buffers and
// slices that are whole, aligned 32-bit words.
#pragma once

#include "src/channel.cuh"

namespace weft::kernels {

// What is sent first, and what becomes of it.
enum class Shape {
  kOneShot,  // the whole input to all; each reduces it
  kTwoShot,  // a slice to each; each reduces one and sends it to all
  kScatter,  // a slice to each; each reduces one
  kGather,   // the whole input to all; each keeps them side by side
};

template <Shape kShape, class Reducer>
class Exchange {
 public:
  WEFT_FN explicit Exchange(const weft_args& args)
      : args_(args),
        start_(Cta::index() * args.piece_bytes),
        length_(lesser(args.piece_bytes, static_cast<u32>(args.slice_bytes) - start_)) {}

  // Reads the first block while the gate is being passed.
  WEFT_FN void begin() { loadFirst(firstBlock()); }

  WEFT_FN bool run(Channel& channel) {
    WEFT_NO_UNROLL
    for (u32 block = firstBlock(); holds(block); block += Warp::count()) {
      if (block != firstBlock()) loadFirst(block);
      sendFirst(channel, block);
    }
    if (!channel.port.flush()) return false;
    if (channel.greets() && !Warp::all(channel.checkHellos())) return false;
    if constexpr (kShape != Shape::kGather) {
      WEFT_NO_UNROLL
      for (u32 block = firstBlock(); holds(block); block += Warp::count()) {
        if (!reduce(channel, block)) return false;
      }
    }
    if constexpr (kShape == Shape::kTwoShot || kShape == Shape::kGather) {
      if (!channel.port.flush()) return false;
      WEFT_NO_UNROLL
      for (u32 block = firstBlock(); holds(block); block += Warp::count()) {
        if (!collect(channel, block)) return false;
      }
    }
    return true;
  }

 private:
  using Lanes = Block<1>;
  static constexpr u32 kRanks = WEFT_EXCHANGE_RANKS;
  static constexpr u32 kPayload = 12;
  static constexpr u32 kBlockPayload = Lanes::kUnits * kPayload;
  static constexpr bool kScatters = kShape == Shape::kTwoShot || kShape == Shape::kScatter;

  WEFT_FN static u32 firstBlock() { return Warp::index(); }
  WEFT_FN bool holds(u32 block) const { return block * kBlockPayload < length_; }
  WEFT_FN static u32 packetsIn(i32 bytes) { return bytes > 0 ? (bytes + kPayload - 1u) / kPayload : 0; }

  // Calls visit(rank) in rank order.
  template <class Visit>
  WEFT_FN void eachRank(Visit visit) const {
    WEFT_UNROLL
    for (u32 rank = 0; rank < kRanks; ++rank) {
      if (rank == args_.ranks) break;
      visit(rank);
    }
  }

  // The bytes of a slice from the start of a block to the end of this channel's piece; negative past it.
  // Only an AllReduce's slices differ in length.
  WEFT_FN i32 bytesFrom(u32 slice, u32 block) const {
    i32 length = length_;
    if constexpr (kShape == Shape::kOneShot || kShape == Shape::kTwoShot) {
      length = lesser<i32>(length, static_cast<u32>(args_.message_bytes) - offsetOf(slice, 0));
    }
    return lesser<i32>(length - block * kBlockPayload, kBlockPayload);
  }

  WEFT_FN u32 offsetOf(u32 slice, u32 block) const {
    return slice * static_cast<u32>(args_.slice_bytes) + start_ + block * kBlockPayload;
  }

  WEFT_FN static Unit load(Local block, i32 bytes, u32 unit) {
    Unit packet{};
    WEFT_UNROLL
    for (i32 word = 0; word < 3; ++word) {
      if (static_cast<i32>(unit * kPayload) + 4 * word < bytes) packet.words[word] = (block + unit * kPayload + 4 * word).load<u32>();
    }
    return packet;
  }

  WEFT_FN static void store(Local block, i32 bytes, u32 unit, const Unit& packet) {
    WEFT_UNROLL
    for (i32 word = 0; word < 3; ++word) {
      if (static_cast<i32>(unit * kPayload) + 4 * word < bytes) (block + unit * kPayload + 4 * word).store(packet.words[word]);
    }
  }

  WEFT_FN void loadBlock(Lanes& into, u32 slice, u32 block) const {
    const Local from = Local(args_.input) + offsetOf(slice, block);
    const i32 bytes = bytesFrom(slice, block);
    Lanes::eachUnit(Lanes::kUnits, [&](u32 slot, u32 unit) { into.slots[slot] = load(from, bytes, unit); });
  }

  WEFT_FN void storeBlock(const Lanes& from, u32 slice, u32 block, i32 bytes) const {
    const Local to = Local(args_.output) + offsetOf(slice, block);
    Lanes::eachUnit(Lanes::kUnits, [&](u32 slot, u32 unit) { store(to, bytes, unit, from.slots[slot]); });
  }

  WEFT_FN void loadFirst(u32 block) {
    if constexpr (kScatters) {
      eachRank([&](u32 owner) { loadBlock(first_[owner], owner, block); });
    } else {
      loadBlock(first_[0], 0, block);
    }
  }

  WEFT_FN void sendFirst(Channel& channel, u32 block) {
    if constexpr (kScatters) {
      eachRank([&](u32 owner) {
        if (owner == args_.rank) return;
        const u32 packets = packetsIn(bytesFrom(owner, block));
        stage(channel, first_[owner], packets);
        send(channel, first_[owner], packets, 0, owner, block);
      });
    } else {
      sendToAll(channel, first_[0], packetsIn(bytesFrom(0, block)), 0, block);
      if constexpr (kShape == Shape::kGather) storeBlock(first_[0], args_.rank, block, bytesFrom(0, block));
    }
  }

  WEFT_FN bool reduce(Channel& channel, u32 block) const {
    const u32 slice = kScatters ? args_.rank : 0;
    const i32 bytes = bytesFrom(slice, block);
    const Reducer reducer(args_);
    Lanes result;
    loadBlock(result, slice, block);
    bool arrived = true;
    Lanes::eachUnit(packetsIn(bytes), [&](u32 slot, u32 unit) {
      Unit packets[kRanks];
      arrived = arrived && receive(channel, packets, 0, block, unit, [](u32) { return true; });
      auto state = reducer.start();
      eachRank([&](u32 sender) {
        const Unit next[1] = {sender == args_.rank ? result.slots[slot] : packets[sender]};
        reducer.fold(state, next, 1, 0);
      });
      result.slots[slot] = reducer.result(state);
    });
    if (!Warp::all(arrived)) return false;
    if constexpr (kShape == Shape::kTwoShot) sendToAll(channel, result, packetsIn(bytes), args_.ranks - 1, block);
    storeBlock(result, kShape == Shape::kTwoShot ? slice : 0, block, bytes);
    return true;
  }

  WEFT_FN bool collect(Channel& channel, u32 block) const {
    const u32 firstSlot = kShape == Shape::kTwoShot ? args_.ranks - 1 : 0;
    bool arrived = true;
    Lanes::eachUnit(packetsIn(bytesFrom(0, block)), [&](u32, u32 unit) {
      const auto sends = [&](u32 owner) { return static_cast<i32>(unit * kPayload) < bytesFrom(owner, block); };
      Unit packets[kRanks];
      arrived = arrived && receive(channel, packets, firstSlot, block, unit, sends);
      if (!arrived) return;
      eachRank([&](u32 owner) {
        if (owner != args_.rank) store(Local(args_.output) + offsetOf(owner, block), bytesFrom(owner, block), unit, packets[owner]);
      });
    });
    return Warp::all(arrived);
  }

  // A receiver's slots for one exchange are in the senders' order, from firstSlot on.
  WEFT_FN u32 mailbox(const Channel& channel, u32 firstSlot, u32 sender, u32 receiver, u32 block) const {
    const u32 slot = Cta::index() * args_.slots + firstSlot + sender - (sender > receiver);
    return args_.mail + channel.parity() * args_.mail_half + slot * args_.slot_bytes + block * Lanes::kBytes;
  }

  WEFT_FN static void stage(Channel& channel, Lanes& block, u32 packets) {
    Lanes::eachSlot(packets, [&](u32 slot) { block.slots[slot].words[3] = channel.packetFlag(0); });
    channel.port.stagePackets(block, packets);
  }

  WEFT_FN void send(Channel& channel, const Lanes& staged, u32 packets, u32 firstSlot, u32 receiver, u32 block) const {
    channel.port.sendPackets(channel.at(receiver, mailbox(channel, firstSlot, args_.rank, receiver, block)), staged, packets);
  }

  WEFT_FN void sendToAll(Channel& channel, Lanes& data, u32 packets, u32 firstSlot, u32 block) const {
    stage(channel, data, packets);
    eachRank([&](u32 receiver) {
      if (receiver != args_.rank) send(channel, data, packets, firstSlot, receiver, block);
    });
  }

  // Polls for a packet from every peer that sends(peer) one, all at once.
  template <class Sends>
  WEFT_FN bool receive(const Channel& channel, Unit (&packets)[kRanks], u32 firstSlot, u32 block, u32 unit, Sends sends) const {
    const u32 flag = channel.packetFlag(0);
    WEFT_UNROLL
    for (u32 sender = 0; sender < kRanks; ++sender) packets[sender] = {0, 0, 0, flag};
    eachRank([&](u32 sender) {
      if (sender != args_.rank && sends(sender)) packets[sender].words[3] = 0;
    });
    const auto allArrived = [&] {
      eachRank([&](u32 sender) {
        const Local at = Local(args_.home) + (mailbox(channel, firstSlot, sender, args_.rank, block) + unit * kUnitBytes);
        if (packets[sender].words[3] != flag) packets[sender] = at.pollUnit();
      });
      return allCarry(packets, flag);
    };
    return channel.watch().await(allArrived, [&] { return firstLate(packets, flag); });
  }

  const weft_args& args_;
  // This channel's piece of a full slice.
  u32 start_, length_;
  Lanes first_[kScatters ? kRanks : 1];
};

}  // namespace weft::kernels
