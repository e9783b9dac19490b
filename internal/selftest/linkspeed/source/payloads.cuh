// The kernel that moves and checks payloads. It waits for no other kernel, so its CTAs need not all run at
// once. A payload is computed in registers, which leaves only the link and the peer's memory to be timed.
#pragma once

#include "source/common.cuh"

namespace weft::p2p {

using Tile = Block<kPortDepth>;

// A port for each warp, and then a count for each thread. cpu has larger ports, and two warps at most.
static_assert((WEFT_CPU ? 2 : kThreads / kWarpThreads) * kPortBytes + kThreads * sizeof(u32) <= kSharedBytes);

WEFT_FN void generate(Tile& tile, u32 units, u64 position) {
  tile.eachUnit(units,
                [&](u32 slot, u32 unit) { tile.slots[slot] = bitCast<Unit>(payload(position + unit)); });
}

WEFT_FN u32 countMatches(const Tile& tile, u32 units, u64 position) {
  u32 matches = 0;
  tile.eachUnit(units, [&](u32 slot, u32 unit) {
    const UnitHalves got = bitCast<UnitHalves>(tile.slots[slot]), want = payload(position + unit);
    matches += got.low == want.low && got.high == want.high;
  });
  return matches;
}

// Takes this warp's tiles of its lane's payload, and returns this thread's matches.
WEFT_FN u32 takeTiles(const Args& args, Port& port) {
  const Lane& lane = args.lane();
  const u64 warp = Cta::index() / args.laneCount * Warp::count() + Warp::index();
  const u64 warps = Cta::count() / args.laneCount * Warp::count();
  u32 matches = 0;
  WEFT_NO_UNROLL
  for (u64 first = warp * Tile::kUnits; first < args.count; first += warps * Tile::kUnits) {
    const u32 units = static_cast<u32>(lesser<u64>(args.count - first, Tile::kUnits));
    const Local local = Local(lane.local) + first * kUnitBytes;
    const Remote remote = lane.remote() + first * kUnitBytes;
    Tile tile;
    tile.clear();
    if (args.action == Action::kFill) {
      generate(tile, units, lane.sentSeed + first);
      tile.store(local, units);
    } else if (args.action == Action::kPut) {
      generate(tile, units, lane.sentSeed + first);
      port.sending(tile, units, [&] { port.send(remote, tile, units); });
    } else if (args.action == Action::kGet) {
      if (!port.fetching([&] { port.fetch<kPortDepth>(0, remote, units); })) break;
      port.take(tile, 0, remote, units);
      matches += countMatches(tile, units, lane.expectedSeed + first);
    } else {
      tile.load(local, units);
      matches += countMatches(tile, units, lane.expectedSeed + first);
    }
  }
  return matches;
}

// The host waits between a launch that writes a payload and the one that reads it, and stands in for a flag.
WEFT_FN void movePayloads(const Args& args) {
  const bool leads = Cta::rank() == 0, transfers = args.action == Action::kPut || args.action == Action::kGet;
  Port port(Shared::base() + Warp::index() * kPortBytes, args.lane().endpoints, args.watch);
  u64 start = 0;
  if (leads) {
    transfers ? acquireFromPeers() : acquireTransfers();
    start = nanoseconds();
  }
  Cta::sync();

  const Shared counts = Shared::base() + Warp::count() * kPortBytes;
  (counts + Cta::rank() * sizeof(u32)).store(takeTiles(args, port));
  (void)port.close();  // A failure has already been told to the host.
  Cta::sync();
  if (!leads) return;
  // On mapped this is what waits for the stores, so it is timed.
  transfers ? releaseTransfers() : releaseToPeers();
  const u64 stop = nanoseconds();

  u64 matches = 0;
  for (u32 thread = 0; thread < Cta::size(); ++thread) matches += (counts + thread * sizeof(u32)).load<u32>();
  args.record(start, stop, matches);
}

}  // namespace weft::p2p

WEFT_KERNEL(weft_p2p_payloads, weft::p2p::Args, weft::p2p::kThreads, 2) { weft::p2p::movePayloads(args); }
