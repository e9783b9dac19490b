// Collectives that a CTA calls from inside a kernel. CTA i of every rank forms a channel with CTA i of the
// others, and Go's Needs.Channels reserves the channels' scratch space.
//
//   allReduce<Op, T>(context, memory, count, load, store)      T load(i)        store(i, T)
//   reduceScatter<Op, T>(context, memory, count, load, store)  T load(rank, i)  store(i, T)
//   allGather<T>(context, memory, count, load, store)          T load(i)        store(rank, i, T)
//
// i is a u32 below count. reduceScatter's load gives what this rank adds to the share of `rank`, and
// allGather's store gets what `rank` loaded. Both are called for this rank too.
//
// Calling. Every thread of the CTA makes the call, with equal arguments. The CTAs of a channel make the same
// calls in the same order, or the communicator fails with ErrMismatch. They must be able to run at the same
// time, and two kernels of one rank must not use a reservation at once. `memory` is collectiveBytes(threads)
// of shared memory, aligned to 128 bytes, which is the call's only until it returns.
//
// Hooks. A call that succeeds runs each hook exactly once for each index, or each rank and index. One thread,
// which the call picks, runs all the hooks of index i, and the loads before the stores. So store may
// overwrite what load reads for the same i. Different indices have no order, and a hook must not sync.
//
// Syncs. A call starts and ends with a CTA sync: load sees what any thread wrote before the call, and every
// thread sees what store wrote after it. It orders no other memory between ranks; a Barrier does.
//
// Values. T is float, double, Half, BFloat, i32, u32, i64 or u64, and Op is kSum, kMin or kMax. Ranks are
// combined in rank order, Half and BFloat in float32 with one rounding, so the bits depend neither on the
// rank nor on the count. Integer sums wrap. Any NaN gives a NaN, and -0 is less than +0.
//
// Failure. A call returns false on every thread or on none. After false the communicator has failed, what
// was stored means nothing, and later calls return false at once.
#pragma once

#include "weft/impl/cta_channel.cuh"

namespace weft {

// The shared memory that a call needs in a CTA of this many threads: none unless the transport stages.
// Go's Context.CollectiveBytes gives the same.
WEFT_FN constexpr u32 collectiveBytes(u32 threads) {
  return (threads + kWarpThreads - 1) / kWarpThreads * kPortBytes;
}

namespace impl {

// Sending everything to everyone saves a hop, which is worth about this many packets of a CTA's time.
constexpr u32 kOneHopPackets = 2048;

// Reduces what every rank has sent to this one.
template <Op kOp, class T, class Store>
WEFT_FN bool storeReduced(const CtaChannel& channel, Stretch<T> stretch, Store& store) {
  return channel.checkHeaders() && channel.eachPacket(stretch.packets(), [&](u32 packet) {
    Unit result;
    if (!channel.reduce<kOp, T>(packet, result)) return false;
    stretch.unpack(packet, result, store);
    return true;
  });
}

template <Op kOp, class T, class Load, class Store>
WEFT_FN bool reduceInOneHop(CtaChannel& channel, Stretch<T> stretch, Load& load, Store& store) {
  channel.broadcast(stretch.packets(), [&](u32 packet) { return stretch.pack(packet, load); });
  return storeReduced<kOp>(channel, stretch, store);
}

// Each rank reduces a share and sends it to all, in the next packets of the same slots.
template <Op kOp, class T, class Load, class Store>
WEFT_FN bool reduceInTwoHops(CtaChannel& channel, Stretch<T> stretch, Load& load, Store& store) {
  const u32 share = (stretch.packets() + channel.ranks() - 1) / channel.ranks();
  channel.scatter(share, [&](u32 owner, u32 packet) { return stretch.pack(owner * share + packet, load); });
  const auto reduced = [&](u32 packet, Unit& result) { return channel.reduce<kOp, T>(packet, result); };
  return channel.checkHeaders() && channel.relay(share, share, reduced) &&
         channel.eachPacket(share, [&](u32 packet) {
           return channel.receive(share + packet, [&](u32 owner, const Unit& result) {
             stretch.unpack(owner * share + packet, result, store);
           });
         });
}

}  // namespace impl

template <Op kOp, class T, class Load, class Store>
[[nodiscard]] WEFT_FN bool allReduce(const Context& context, Shared memory, u32 count, Load load,
                                     Store store) {
  using namespace impl;
  const u32 ranks = context.size(), slot = context.channels.slotPackets;
  const bool oneHop = ranks <= 2 || count <= lesser(slot, kOneHopPackets / ranks) * Stretch<T>::kPerPacket;
  return CtaChannel::call<T>(context, memory, describeCall<T, kOp>(Collective::kAllReduce, count),
                             oneHop ? slot : slot / 2 * ranks, [&](CtaChannel& channel, Stretch<T> stretch) {
                               return oneHop ? reduceInOneHop<kOp>(channel, stretch, load, store)
                                             : reduceInTwoHops<kOp>(channel, stretch, load, store);
                             });
}

// count is the length of one rank's share.
template <Op kOp, class T, class Load, class Store>
[[nodiscard]] WEFT_FN bool reduceScatter(const Context& context, Shared memory, u32 count, Load load,
                                         Store store) {
  using namespace impl;
  const auto round = [&](CtaChannel& channel, Stretch<T> stretch) {
    channel.scatter(stretch.packets(), [&](u32 owner, u32 packet) {
      return stretch.pack(packet, [&](u32 i) { return load(owner, i); });
    });
    return storeReduced<kOp>(channel, stretch, store);
  };
  return CtaChannel::call<T>(context, memory, describeCall<T, kOp>(Collective::kReduceScatter, count),
                             context.channels.slotPackets, round);
}

// count is the length of one rank's share. Every bit is kept.
template <class T, class Load, class Store>
[[nodiscard]] WEFT_FN bool allGather(const Context& context, Shared memory, u32 count, Load load,
                                     Store store) {
  using namespace impl;
  const auto round = [&](CtaChannel& channel, Stretch<T> stretch) {
    channel.broadcast(stretch.packets(), [&](u32 packet) { return stretch.pack(packet, load); });
    return channel.checkHeaders() && channel.eachPacket(stretch.packets(), [&](u32 packet) {
      return channel.receive(packet, [&](u32 sender, const Unit& arrived) {
        stretch.unpack(packet, arrived, [&](u32 i, T value) { store(sender, i, value); });
      });
    });
  };
  return CtaChannel::call<T>(context, memory, describeCall<T>(Collective::kAllGather, count),
                             context.channels.slotPackets, round);
}

}  // namespace weft
