#include "link_args.h"
#include "weft/cft.cuh"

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
  const Shared unit = Shared::base();
  Queue<Warp> queue(unit + kUnitBytes, endpoints, Watch{watched, watched + 8, watched + 16});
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
  }
  if (!queue.close() || Warp::rank() != 0) return;
  releaseTransfers();
  Local(args.home + WEFT_LINK_FETCHED).store(unit.load<Words>());
  Local(args.home + WEFT_LINK_DONE).store(args.value);
}
