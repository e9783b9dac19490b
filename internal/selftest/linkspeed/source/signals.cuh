// The kernel that waits for peers: a CTA of one thread for each lane. The host zeroes the flags first.
#pragma once

#include "source/common.cuh"

namespace weft::p2p {

// A flag has its trip's number, counting from 1, above 32 bits of payload.
WEFT_FN u64 flagOf(u64 seed, u64 trip) { return (trip + 1) << 32 | payload(seed + trip).low >> 32; }

WEFT_FN void exchangeFlags(const Args& args) {
  const Lane& lane = args.lane();
  Queue<Thread> queue(Shared::base(), lane.endpoints, args.watch);
  u64 start = 0, matches = 0;
  const auto send = [&](u64 trip) {
    return static_cast<bool>(
        queue.retrying([&] { queue.signal(lane.remote(), flagOf(lane.sentSeed, trip)); }));
  };
  const auto receive = [&](u64 trip) {
    u64 flag = 0;
    const auto arrived = [&] { return (flag = Local(lane.local).poll()) >> 32 > trip; };
    if (!args.watch.await(arrived, [&] { return static_cast<u32>(lane.peer); })) return false;
    matches += flag == flagOf(lane.expectedSeed, trip);
    return true;
  };

  const bool answers = args.action == Action::kPong;
  WEFT_NO_UNROLL
  for (u64 trip = 0; trip <= args.count; ++trip) {
    if ((answers && !receive(trip)) || !send(trip) || (!answers && !receive(trip))) break;
    if (trip == 0) start = nanoseconds();  // That trip took up the skew of the launches.
  }
  if (args.action != Action::kMeet) args.record(start, nanoseconds(), matches);
  (void)queue.close();  // A failure has already been told to the host.
}

}  // namespace weft::p2p

WEFT_KERNEL(weft_p2p_signals, weft::p2p::Args, 32, 1) { weft::p2p::exchangeFlags(args); }
