// The direct one-shot and two-shot plans, specialised for up to eight ranks, one round and whole, aligned
// units. It reads no program, and has a block's loads in flight while it stores the block before.
//
// It makes exactly the transfers and signals that Tiles would, so each rank picks between the two on its own.
// An absent rank moves no units, which switches instructions off without a branch.
#pragma once

#include "src/frame/execute.cuh"
#include "src/protocols/fusion.cuh"
#include "src/reduce/reducers.cuh"

namespace weft::kernels {

// Peers read the input and write the output, so a Fusion cannot convert either.
template <class Reducer, class Fusion = Unfused>
class Direct : public DefaultBody {
 public:
  WEFT_FN explicit Direct(const weft_args& args) : args_(args) {}

  WEFT_FN static bool isDirect(const weft_args&) { return true; }

  WEFT_FN bool run(Channel& channel) const {
    if (!Cta::all(!channel.ownsHeaders() || channel.checkHeaders())) return false;
    const bool gathers = !Fusion::kAddsOutput && !(args_.flags & WEFT_FETCHES);
    const bool moved = gathers            ? move<4, 1, WEFT_EXCHANGE_RANKS>(channel.port)
                       : args_.ranks <= 2 ? move<Fusion::kHeavy ? 2 : 4, 2, 2>(channel.port)
                       : args_.ranks <= 4 ? move<Fusion::kHeavy ? 1 : 2, 4, 4>(channel.port)
                                          : move<1, 8, 8>(channel.port);
    if (!Cta::all(channel.port.healthy() && moved)) return false;
    if (!channel.signal(args_.ranks - 1, [&](u32 i) { return after(i + 1); }, 0, 0)) return false;
    WEFT_NO_UNROLL
    for (u32 distance = Cta::size() - Cta::rank(); distance < args_.ranks; distance += Cta::size()) {
      if (!channel.awaitSignal(WEFT_SIGNAL_AT, after(distance), 0, 0)) return false;
      acquireTransfers();  // redundant: kernelEnd
    }
    return true;
  }

 private:
  // Where this channel's piece of the rank's slice lies.
  struct Piece {
    u64 inInput, inOutput;
    u32 bytes;
  };

  WEFT_FN bool scatters() const { return args_.flags & WEFT_SCATTERS; }

  WEFT_FN u32 after(u32 distance) const {
    const u32 rank = args_.rank + distance;
    return rank >= args_.ranks ? rank - args_.ranks : rank;
  }

  WEFT_FN Piece ownPiece(bool gathers) const {
    const u64 inSlice = u64{Cta::index()} * args_.piece_bytes, slice = args_.rank * args_.slice_bytes;
    const i64 left = lesser<i64>(args_.message_bytes - slice, args_.slice_bytes) - inSlice;
    return {(gathers ? 0 : slice) + inSlice, (scatters() ? 0 : slice) + inSlice,
            left > 0 ? static_cast<u32>(lesser<i64>(left, args_.piece_bytes)) : 0};
  }

  template <u32 kDepth, u32 kSources, u32 kRanks>
  WEFT_FN bool move(Port& port) const {
    using Lanes = Block<kDepth>;
    const Piece piece = ownPiece(kSources == 1);
    const auto unitsAt = [&](u32 at) { return lesser(piece.bytes - at, Lanes::kBytes) / kUnitBytes; };
    u32 at = Warp::index() * Lanes::kBytes;
    if (at >= piece.bytes) return true;
    // If the fusion adds it, the last is the output as it was.
    Lanes in[kSources + Fusion::kAddsOutput];
    if (!read<kSources>(port, in, piece.inInput + at, unitsAt(at))) return false;
    WEFT_NO_UNROLL
    while (at < piece.bytes) {
      Lanes out;
      // g++ vectorises the sum only if it knows the count.
      if (WEFT_CPU && args_.ranks == kSources) {
        Lanes::eachSlot(unitsAt(at),
                        [&](u32 slot) { out.slots[slot] = reduce<kSources>(in, slot, kSources); });
      } else {
        Lanes::eachSlot(unitsAt(at),
                        [&](u32 slot) { out.slots[slot] = reduce<kSources>(in, slot, args_.ranks); });
      }
      const u32 next = at + Warp::count() * Lanes::kBytes;
      if (next < piece.bytes && !read<kSources>(port, in, piece.inInput + next, unitsAt(next))) return false;
      write<kRanks>(port, out, piece.inOutput + at, unitsAt(at));
      at = next;
    }
    return true;
  }

  template <u32 kSources, u32 kDepth>
  WEFT_FN bool read(Port& port, Block<kDepth>* in, u64 offset, u32 units) const {
    const auto inputOf = [&](u32 rank) { return endpointsOf(args_).at(rank, args_.input_offset + offset); };
    const auto fetch = [&] {
      for (u32 rank = 0; rank < args_.ranks; ++rank) {
        if (rank != args_.rank) port.template fetch<kDepth>(rank, inputOf(rank), units);
      }
    };
    if (kSources > 1 && !port.fetching(fetch)) return false;
    WEFT_UNROLL
    for (u32 rank = 0; rank < kSources; ++rank) {
      in[rank].clear();
      port.takeOr(kSources == 1 || rank == args_.rank, Local(args_.input) + offset, in[rank], rank,
                  inputOf(rank), rank < args_.ranks ? units : 0);
    }
    if constexpr (Fusion::kAddsOutput) {
      in[kSources].clear();
      in[kSources].load(Local(args_.output) + offset, units);
    }
    return true;
  }

  template <u32 kSources, u32 kDepth>
  WEFT_FN Unit reduce(const Block<kDepth>* in, u32 slot, u32 ranks) const {
    Unit units[kSources];
    WEFT_UNROLL
    for (u32 rank = 0; rank < kSources; ++rank) units[rank] = in[rank].slots[slot];
    const Reducer reducer(args_);
    auto state = reducer.start();
    reducer.fold(state, units, ranks, 0);
    if constexpr (Fusion::kAddsOutput) addTerm(reducer, state, in[kSources].slots[slot]);
    return kSources == 1 ? units[0] : reducer.result(state);
  }

  template <u32 kRanks, u32 kDepth>
  WEFT_FN void write(Port& port, const Block<kDepth>& out, u64 offset, u32 units) const {
    out.store(Local(args_.output) + offset, units);
    if (scatters()) return;
    port.sending(out, units, [&] {
      WEFT_UNROLL
      for (u32 distance = 1; distance < kRanks; ++distance) {
        port.send(endpointsOf(args_).at(after(distance), args_.output_offset + offset), out,
                  distance < args_.ranks ? units : 0);
      }
    });
  }

  const weft_args& args_;
};

}  // namespace weft::kernels
