#include "link_args.h"
#include "weft/cft.cuh"

namespace weft::links {

WEFT_FN u64 nanoseconds() {
#if WEFT_CPU
  return cpu::machine->nanoseconds();
#else
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
#endif
}

// Writes a block to a peer, fences, and reads it back, many times over. It uses a Port, as the collectives
// do.
WEFT_FN void timeRoundTrips(const weft_link_args& args, const Endpoints& endpoints, const Watch& watch) {
  constexpr u32 kDepth = WEFT_LINK_BLOCK_BYTES / Block<1>::kBytes, kUnits = Block<kDepth>::kUnits;
  static_assert(portBytes(kDepth) <= WEFT_LINK_SHARED_BYTES);
  Port port(Shared::base(), endpoints, watch, kDepth);
  const Remote theirs = endpoints.at(args.peer, WEFT_LINK_BLOCK);
  Block<kDepth> block;
  block.clear();
  const u64 began = nanoseconds();
  WEFT_NO_UNROLL
  for (u32 trip = 0; trip < WEFT_LINK_TRIPS; ++trip) {
    port.sending(block, kUnits, [&] { port.send(theirs, block, kUnits); });
    releaseTransfers();
    if (!port.fetching([&] { port.fetch<kDepth>(0, theirs, kUnits); })) break;
    port.take(block, 0, theirs, kUnits);
  }
  const u64 elapsed = nanoseconds() - began;
  if (!port.close() || Warp::rank() != 0) return;
  Local(args.home + WEFT_LINK_ELAPSED).store(elapsed);
  Local(args.home + WEFT_LINK_DONE).store(args.value);
}

}  // namespace weft::links

// Makes one transfer, as one warp. It waits for no other kernel.
WEFT_KERNEL(check_link, weft_link_args, 32, 1) {
  using namespace weft;
  struct alignas(kUnitBytes) Words {
    u64 value, complement;
  };
  const u32 capabilities = (args.multicasts ? kHardwareMulticast : 0u) |
                           (args.counts ? kHardwareCounting : 0u) | (args.own_access ? kOwnAccess : 0u);
  const Endpoints endpoints{args.base, args.multicast, args.shift, args.ranks, args.rank, capabilities};
  const u64 watched = args.home + WEFT_LINK_WATCH;
  const Watch watch{watched, watched + 8, watched + 16};
  if (args.step == WEFT_LINK_ROUND_TRIPS) return links::timeRoundTrips(args, endpoints, watch);
  const Shared unit = Shared::base();
  Queue<Warp> queue(unit + kUnitBytes, endpoints, watch);
  if (Warp::rank() == 0) unit.store(Words{args.value, ~args.value});
  queue.handOver();

  const Remote inbox = endpoints.at(args.peer, WEFT_LINK_INBOX);
  const Multicast inboxes = endpoints.everyone(WEFT_LINK_INBOX);
  switch (args.step) {
    case WEFT_LINK_PUT:
      queue.put(inbox, unit, kUnitBytes);
      break;
    case WEFT_LINK_PUT_MASKED:
      queue.putMasked(inbox, unit, 0x00ff);
      queue.putMasked(inbox, unit, 0xff00);
      break;
    case WEFT_LINK_RED:
      // Whatever x is, (x | v) & v is v, and so is (x & v) | v.
      queue.red<Op::kOr, u64>(inbox, unit, kUnitBytes);
      queue.red<Op::kAnd, u64>(inbox, unit, kUnitBytes);
      break;
    case WEFT_LINK_GET:
      queue.get(unit, endpoints.at(args.peer, WEFT_LINK_OUTBOX), kUnitBytes);
      break;
    case WEFT_LINK_PUT_COUNTED:
      queue.putCounted(inbox, WEFT_LINK_COUNTER, unit, kUnitBytes);
      break;
    case WEFT_LINK_MULTICAST_PUT:
      queue.put(inboxes, unit, kUnitBytes);
      break;
    case WEFT_LINK_MULTICAST_PUT_COUNTED:
      queue.putCounted(inboxes, WEFT_LINK_COUNTER, unit, kUnitBytes);
      break;
    case WEFT_LINK_PULL_SUM:
      queue.pullRed<Op::kSum, u64>(unit, endpoints.everyone(WEFT_LINK_OUTBOX), kUnitBytes);
      break;
    case WEFT_LINK_PULL_HALVES:
      queue.pullRed<Op::kSum, Half>(unit, endpoints.everyone(WEFT_LINK_HALVES), kUnitBytes);
      break;
    case WEFT_LINK_PULL_BFLOATS:
      queue.pullRed<Op::kSum, BFloat>(unit, endpoints.everyone(WEFT_LINK_BFLOATS), kUnitBytes);
      break;
    case WEFT_LINK_PULL_FLOATS:
      queue.pullRed<Op::kSum, float>(unit, endpoints.everyone(WEFT_LINK_FLOATS), kUnitBytes);
      break;
  }
  if (!queue.close() || Warp::rank() != 0) return;
  releaseTransfers();
  Local(args.home + WEFT_LINK_FETCHED).store(unit.load<Words>());
  Local(args.home + WEFT_LINK_DONE).store(args.value);
}
