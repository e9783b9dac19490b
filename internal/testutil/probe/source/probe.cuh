#include "probe_args.h"
#include "weft/cft.cuh"

// Runs as one warp.
WEFT_KERNEL(probe, ProbeArgs, 32, 1) {
  using namespace weft;
  Grid::awaitEarlier();
  const Watch watch{args.watch, args.watch + 8, args.watch + 16};
  const bool opened =
      args.gate == 0 || watch.await([&] { return Local(args.gate).poll() != 0; }, [] { return kNoRank; });
  if (!Warp::all(opened)) return;

  const u64 value = (args.from ? Local(args.from).poll() : 0) * 10 + args.digit;
  Warp::sync();
  if (args.to && Warp::rank() == 0) Local(args.to).post(value);
  if (args.shift == 0) return;

  Block<1> block;
  block.slots[0] = Unit{{static_cast<u32>(value), static_cast<u32>(value >> 32), 0, 0}};
  const Endpoints endpoints{args.base, 0, static_cast<u32>(args.shift)};
  Port port(Shared::base(), endpoints, watch);
  port.sending(block, 1, [&] { port.send(endpoints.at(args.peer, args.offset), block, 1); });
  // A failure is already in the watch's error word, and shows as a missing value.
  static_cast<void>(port.close());
}
