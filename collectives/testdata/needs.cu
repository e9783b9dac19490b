#include "weft/cft.cuh"

using namespace weft;

struct Args {
  Context context;
  Window window;
  bool multicast;
};

// Rank 0 puts a 7 in its own window, or in every rank's.
WEFT_KERNEL(put_seven, Args, 32, 1) {
  if (args.context.rank() != 0) return;
  const Shared tile = Shared::base();
  Queue<Warp> queue(tile + kUnitBytes, args.context.endpoints, args.context.watch);
  if (Warp::rank() == 0) tile.store(Unit{7, 7, 7, 7});
  queue.handOver();
  if (args.multicast) {
    queue.put(args.context.everyone(args.window, 0), tile, kUnitBytes);
  } else {
    queue.put(args.context.at(args.window, 0, 0), tile, kUnitBytes);
  }
  (void)queue.close();
}
