#pragma once

#include "src/multinode/admit.cuh"

namespace weft::multinode {

// Copies between the caller's buffers and the staging areas. Unlike a copy engine, it does nothing once the
// rank has failed or closed.
WEFT_FN void move(const weft_move_args& args) {
  if (!admitsLaunch(args.watch)) return;
  const auto place = [](u64 places, u32 row) {
    return places ? (Local(places) + row * sizeof(u32)).load<u32>() : row;
  };
  const u32 units = unitsIn(args.bytes);
  for (u32 i = Cta::index() * Cta::size() + Cta::rank(); i < args.rows * units;
       i += Cta::count() * Cta::size()) {
    const u32 row = i / units, at = i % units * kUnitBytes, bytes = lesser(args.bytes - at, kUnitBytes);
    const Local from(args.src + place(args.src_places, row) * args.src_stride + at);
    const Local to(args.dst + place(args.dst_places, row) * args.dst_stride + at);
    if ((from.address() | to.address() | bytes) % kUnitBytes == 0) {
      to.store(from.load<Unit>());
    } else {
      storeRagged(to, loadRagged(from, bytes), bytes);
    }
  }
}

}  // namespace weft::multinode
