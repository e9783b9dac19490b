// The one-shot and two-shot plans under the packet protocol, specialised for one round. A small call is over
// in about the time it takes to read a program, so this reads none.
//
// It sends exactly the packets that Packets would for the same plan, so each rank picks between the
// two on its own, and the tests hold it to the plan by mixing them in one call. It needs buffers and
// slices that are whole, aligned 32-bit words.
//
// In a large team a channel has several CTAs, each of which sends and collects one part of the slices.
#pragma once

#include "src/frame/execute.cuh"
#include "src/protocols/fusion.cuh"
#include "src/reduce/float_sum.cuh"

namespace weft::kernels {

// What is sent first, and what becomes of it.
enum class Shape {
  kOneShot,  // the whole input to all; each reduces it
  kTwoShot,  // a slice to each; each reduces one and sends it to all
  kScatter,  // a slice to each; each reduces one
  kGather,   // the whole input to all; each keeps them side by side
};

constexpr u32 kPayload = 12, kBlockPayload = Block<1>::kUnits * kPayload;

// Which part of which channel this CTA is. A small team's channels have one part.
template <bool kLarge>
struct Part {
  WEFT_FN static u32 channel(const weft_args& args) {
    return kLarge ? Cta::index() * args.parts_reciprocal >> WEFT_PARTS_SHIFT : Cta::index();
  }

  WEFT_FN static u32 firstSlice(const weft_args& args) {
    return kLarge ? (Cta::index() - channel(args) * args.parts) * args.part_ranks : 0;
  }

  WEFT_FN static bool serves(const weft_args& args, u32 slice) {
    return !kLarge || slice - firstSlice(args) < args.part_ranks;
  }
};

// Says which bytes of the message a block of this channel's piece of a slice holds.
template <Shape kShape, bool kLarge>
class EvenCut {
 public:
  WEFT_FN explicit EvenCut(const weft_args& args)
      : args_(args), start_(Part<kLarge>::channel(args) * args.piece_bytes) {}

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

// For up to kRanks ranks, or if kLarge for any number in batches of so many. Every loop over a batch is
// unrolled and free of branches: an absent rank, or this one, only switches instructions off.
template <Shape kShape, class Reducer, class Fusion, class Cut, u32 kRanks, bool kLarge>
class ExchangeAmong {
 public:
  using Lanes = Block<1>;
  static constexpr bool kScatters = kShape == Shape::kTwoShot || kShape == Shape::kScatter;
  // The input that a warp sends first.
  using Outgoing = Lanes[kScatters ? WEFT_BATCH_RANKS : 1];

  WEFT_FN explicit ExchangeAmong(const weft_args& args) : args_(args) {}

  WEFT_FN void loadFirst(Outgoing& outgoing) const { load(outgoing, firstOwner(), firstBlock(kSends)); }

  WEFT_FN bool run(Channel& channel, Outgoing& outgoing) const {
    eachBlock(kSends, [&](u32 block) {
      const auto send = [&](u32 first) {
        if (block != firstBlock(kSends) || first != firstOwner()) load(outgoing, first, block);
        sendFirst(channel, outgoing, first, block);
        return true;
      };
      return kScatters ? eachOwnBatch(send) : !ownsSlice() || send(firstOwner());
    });
    if (!channel.port.healthy()) return false;
    if (channel.ownsHeaders() && !Warp::all(channel.checkHeaders())) return false;  // redundant: vote
    if (kReduces && ownsSlice() && !eachBlock(kSums, [&](u32 block) { return reduce(channel, block); }))
      return false;
    if (!kCollects) return true;
    return channel.port.healthy() && eachBlock(kCollecting, [&](u32 block) {
             return eachOwnBatch([&](u32 first) { return collect(channel, first, block); });
           });
  }

 private:
  static constexpr bool kReduces = kShape != Shape::kGather;
  static constexpr bool kCollects = kShape == Shape::kTwoShot || kShape == Shape::kGather;
  // A warp's roles.
  static constexpr u32 kSums = 0, kSends = 1, kCollecting = kReduces ? 2 : 0,
                       kRoles = kReduces + 1 + kCollects;

  // A submit holds its warp for a round trip. So where there are warps enough, each block has one for each
  // role, and none reads arrivals behind a submit. In place, that needs all of the input that the CTA sends
  // to be loaded before its first sync.
  WEFT_FN u32 firstBlock(u32 role) const {
    const u32 blocks = (args_.piece_bytes + kBlockPayload - 1) / kBlockPayload;
    const bool loadsOnce = !kScatters || args_.part_ranks <= WEFT_BATCH_RANKS;
    if (WEFT_AS_MAPPED || !loadsOnce || Warp::count() <= kRoles * blocks) return Warp::index();
    return lesser(Warp::index() - role * blocks, blocks);
  }

  WEFT_FN u32 firstOwner() const { return Part<kLarge>::firstSlice(args_); }
  WEFT_FN bool ownsSlice() const { return Part<kLarge>::serves(args_, args_.rank); }

  // Calls visit(first) for each batch of some ranks, until one returns false.
  template <class Visit>
  WEFT_FN static bool eachBatch(u32 first, u32 end, Visit visit) {
    if constexpr (kLarge) {
      WEFT_NO_UNROLL
      for (; first < end; first += kRanks) {
        if (!visit(first)) return false;
      }
    }
    return kLarge || visit(0);
  }

  template <class Visit>
  WEFT_FN bool eachOwnBatch(Visit visit) const {
    return eachBatch(firstOwner(), lesser(firstOwner() + args_.part_ranks, args_.ranks), visit);
  }

  WEFT_FN void load(Outgoing& outgoing, u32 first, u32 block) const {
    if constexpr (kScatters) {
      eachRank([&](u32 i) {
        loadBlock(outgoing[i], args_.input, first + i, block,
                  isPeer(first + i) ? bytesFrom(first + i, block) : 0);
      });
    } else {
      loadBlock(outgoing[0], args_.input, 0, block, ownsSlice() ? bytesFrom(0, block) : 0);
    }
  }

  WEFT_FN bool isPeer(u32 rank) const { return (rank != args_.rank) & (rank < args_.ranks); }
  WEFT_FN static u32 packetsIn(i32 bytes) {
    return (static_cast<u32>(bytes > 0 ? bytes : 0) + kPayload - 1) / kPayload;
  }
  WEFT_FN static bool reaches(i32 bytes, u32 unit, u32 word) {
    return static_cast<i32>(unit * kPayload + 4 * word) < bytes;
  }

  // Follows a packet from every peer. Early CTAs double up on multiprocessors, which costs a call that keeps
  // them busy more than it saves. In a large team a packet does not show that all of a peer's CTAs are
  // running.
  WEFT_FN void admitNextIfLight() const {
    if (!kLarge && args_.piece_bytes < (WEFT_MAX_THREADS / kWarpThreads - 1) * kBlockPayload)
      Grid::admitNext();
  }

  template <class Visit>
  WEFT_FN static void eachRank(Visit visit) {
    WEFT_UNROLL
    for (u32 rank = 0; rank < kRanks; ++rank) visit(rank);
  }

  template <class Visit>
  WEFT_FN bool eachBlock(u32 role, Visit visit) const {
    const u32 length = EvenCut<kShape, kLarge>(args_).length();
    WEFT_NO_UNROLL
    for (u32 block = firstBlock(role); block * kBlockPayload < length; block += Warp::count()) {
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

  // All of a batch's blocks take one submit.
  WEFT_FN void sendFirst(Channel& channel, Outgoing& outgoing, u32 first, u32 block) const {
    if constexpr (kScatters) {
      const auto packetsFor = [&](u32 owner) {
        return isPeer(owner) ? packetsIn(bytesFrom(owner, block)) : 0;
      };
      eachRank([&](u32 i) { stage(channel, outgoing[i], i, packetsFor(first + i)); });
      channel.port.sendingPackets([&] {
        eachRank([&](u32 i) { send(channel, outgoing[i], i, packetsFor(first + i), 0, first + i, block); });
      });
    } else {
      sendToAll(channel, outgoing[0], packetsIn(bytesFrom(0, block)), 0, block, [](u32) {});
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
      auto state = reducer.start();
      eachBatch(0, args_.ranks, [&](u32 first) {
        Unit packets[kRanks];
        arrived = arrived && receive(channel, packets, first, 0, block, unit,
                                     [&](u32 sender) { return isPeer(sender); });
        eachRank([&](u32 i) { packets[i] = first + i == args_.rank ? result.slots[slot] : packets[i]; });
        reducer.fold(state, packets, args_.ranks - first, 0);
        return arrived;
      });
      if constexpr (Fusion::kAddsOutput) addTerm(reducer, state, output.slots[slot]);
      result.slots[slot] = reducer.result(state);
    });
    if (!Warp::all(arrived)) return false;  // redundant: vote
    if (bytes <= 0) return true;
    admitNextIfLight();
    share(channel, result, packetsIn(bytes), slice, block);
    storeBlock(result, kShape == Shape::kTwoShot ? slice : 0, block, bytes);
    return true;
  }

  // Sends the second shot, if there is one. The fusion's attachment takes the same submit.
  WEFT_FN void share(Channel& channel, Lanes& sums, u32 packets, u32 slice, u32 block) const {
    [[maybe_unused]] Lanes attached;
    [[maybe_unused]] u32 at = 0;
    if constexpr (Fusion::kAttaches) {
      const Attachment attachment = Fusion(args_).attachment(channel, sums, packets, slice, block);
      attached.slots[0] = attachment.packet;
      at = attachment.at;
      if (Warp::rank() == 0) (Local(args_.home) + at).postUnit(attachment.packet);
      if (kShape == Shape::kTwoShot) channel.port.stagePackets(attached, 1, 1);
    }
    if constexpr (kShape == Shape::kTwoShot) {
      sendToAll(channel, sums, packets, args_.ranks - 1, block, [&](u32 receiver) {
        if (Fusion::kAttaches)
          channel.port.sendPackets(channel.at(receiver, at), attached, isPeer(receiver), 1);
      });
    }
  }

  WEFT_FN bool collect(Channel& channel, u32 first, u32 block) const {
    const u32 firstSlot = kShape == Shape::kTwoShot ? args_.ranks - 1 : 0;
    const auto bytesOf = [&](u32 owner) { return isPeer(owner) ? bytesFrom(owner, block) : 0; };
    bool arrived = true;
    Lanes::eachUnit(Lanes::kUnits, [&](u32, u32 unit) {
      Unit packets[kRanks];
      arrived = arrived && receive(channel, packets, first, firstSlot, block, unit,
                                   [&](u32 owner) { return reaches(bytesOf(owner), unit, 0); });
      if (kShape == Shape::kGather && arrived && unit == 0) admitNextIfLight();
      if (arrived) eachRank([&](u32 i) { store(packets[i], first + i, block, unit, bytesOf(first + i)); });
    });
    return Warp::all(arrived);  // redundant: vote
  }

  // A receiver's slots for one exchange are in the senders' order, from firstSlot on.
  WEFT_FN u32 mailbox(const Channel& channel, u32 firstSlot, u32 sender, u32 receiver, u32 block) const {
    const u32 first = args_.mail + channel.parity() * args_.mail_half +
                      (Part<kLarge>::channel(args_) * args_.slots + firstSlot) * args_.slot_bytes +
                      block * Lanes::kBytes;
    return first + (sender - (sender > receiver)) * args_.slot_bytes;
  }

  WEFT_FN static void stage(Channel& channel, Lanes& block, u32 bay, u32 packets) {
    Lanes::eachSlot(packets, [&](u32 slot) { block.slots[slot].words[3] = channel.packetFlag(0); });
    channel.port.stagePackets(block, bay, packets);
  }

  WEFT_FN void send(Channel& channel, const Lanes& staged, u32 bay, u32 packets, u32 firstSlot, u32 receiver,
                    u32 block) const {
    channel.port.sendPackets(channel.at(receiver, mailbox(channel, firstSlot, args_.rank, receiver, block)),
                             staged, packets, bay);
  }

  // It calls also(receiver) after each send.
  template <class Also>
  WEFT_FN void sendToAll(Channel& channel, Lanes& data, u32 packets, u32 firstSlot, u32 block,
                         Also also) const {
    stage(channel, data, 0, packets);
    channel.port.sendingPackets([&] {
      eachBatch(0, args_.ranks, [&](u32 first) {
        eachRank([&](u32 i) {
          send(channel, data, 0, isPeer(first + i) ? packets : 0, firstSlot, first + i, block);
          also(first + i);
        });
        return true;
      });
    });
  }

  // Polls for a packet from every rank of a batch that sends(rank) one, all at once.
  template <class Sends>
  WEFT_FN bool receive(const Channel& channel, Unit (&packets)[kRanks], u32 first, u32 firstSlot, u32 block,
                       u32 unit, Sends sends) const {
    const u32 flag = channel.packetFlag(0);
    eachRank([&](u32 i) { packets[i] = {0, 0, 0, sends(first + i) ? 0 : flag}; });
    const auto allArrived = [&] {
      eachRank([&](u32 i) {
        const Local at = Local(args_.home) +
                         (mailbox(channel, firstSlot, first + i, args_.rank, block) + unit * kUnitBytes);
        at.pollPacketIf(packets[i].words[3] != flag, packets[i]);
      });
      return allCarry(packets, flag);
    };
    return channel.watch().await(allArrived, [&] { return first + firstLate(packets, flag); });
  }

  const weft_args& args_;
};

// It moves whole words of the wire's type, so a Fusion cannot convert the input or the output. Teams of more
// than one batch have kernels of their own, since those need more registers.
template <Shape kShape, class Reducer, bool kLarge = false, class Fusion = Unfused,
          class Cut = EvenCut<kShape, kLarge>>
class Exchange : public DefaultBody {
 public:
  WEFT_FN explicit Exchange(const weft_args& args) : args_(args) {}

  // Reads the first block while the call is being admitted.
  WEFT_FN void begin() { Among<WEFT_BATCH_RANKS>(args_).loadFirst(outgoing_); }

  WEFT_FN bool run(Channel& channel) {
    if constexpr (!kLarge) {
      if (args_.ranks <= 2) return Among<2>(args_).run(channel, outgoing_);
      if (args_.ranks <= 4) return Among<4>(args_).run(channel, outgoing_);
    }
    return Among<WEFT_BATCH_RANKS>(args_).run(channel, outgoing_);
  }

 private:
  template <u32 kRanks>
  using Among = ExchangeAmong<kShape, Reducer, Fusion, Cut, kRanks, kLarge>;

  const weft_args& args_;
  typename Among<WEFT_BATCH_RANKS>::Outgoing outgoing_;
};

}  // namespace weft::kernels
