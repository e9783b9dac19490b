// The direct one-shot and two-shot plans, specialised for one round and whole, aligned units. It reads no
// program, and fetches a block while it sends the block before.
//
// It makes exactly the transfers and signals that Tiles would, so each rank picks between the two on its own.
// An absent rank moves no units, which switches instructions off without a branch.
#pragma once

#include "src/frame/execute.cuh"
#include "src/protocols/fusion.cuh"
#include "src/reduce/reducers.cuh"

namespace weft::kernels {

// A staged block waits a whole round trip, so twice as much is kept in flight. The host's blocks are long as
// it is.
constexpr u32 kDirectScale = WEFT_STAGED && !WEFT_CPU ? 2 : 1;
static_assert(kStagedWarps * (portBytes(kDirectScale * kPortDepth) - kPortBytes) + 128 <= WEFT_PORTS_AT);

struct DeepChannel : Channel {
  WEFT_FN DeepChannel(const weft_args& args, u32 call, bool direct)
      : Channel(args, call, direct, kDirectScale * kPortDepth) {}
};

// Peers read the input and write the output, so a Fusion cannot convert either.
template <class Reducer, class Fusion = Unfused>
class Direct : public DefaultBody {
 public:
  using Link = DeepChannel;

  WEFT_FN explicit Direct(const weft_args& args) : args_(args) {}

  WEFT_FN static bool isDirect(const weft_args&) { return true; }

  WEFT_FN bool run(Channel& channel) const {
    if (!Cta::all(!channel.ownsHeaders() || channel.checkHeaders())) return false;
    const bool gathers = !Fusion::kAddsOutput && !(args_.flags & WEFT_FETCHES);
    const bool moved = gathers            ? move<4, 1, WEFT_BATCH_RANKS>(channel.port)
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

  // Some units of the piece.
  struct Span {
    u32 at, units;
  };

  // Calls visit(first) for each batch of kRanks ranks.
  template <u32 kRanks, class Visit>
  WEFT_FN bool eachBatch(Visit visit) const {
    u32 first = 0;
    WEFT_NO_UNROLL
    do {
      if (!visit(first)) return false;
    } while (kRanks == WEFT_BATCH_RANKS && (first += kRanks) < args_.ranks);
    return true;
  }

  // Each turn fetches and reduces one block, and sends the one before.
  template <u32 kShallowDepth, u32 kSources, u32 kRanks>
  WEFT_FN bool move(Port& port) const {
    using Lanes = Block<kShallowDepth * kDirectScale>;
    const Piece piece = ownPiece(kSources == 1);
    // A short piece is dealt out evenly, since a staged warp's block takes as long however short it is.
    const u32 fair =
        (piece.bytes + Warp::count() * Block<1>::kBytes - 1) / (Warp::count() * Block<1>::kBytes);
    const u32 stride = kDirectScale > 1 ? lesser(fair * Block<1>::kBytes, Lanes::kBytes) : Lanes::kBytes;
    Lanes out;
    out.clear();
    Span done{};
    WEFT_NO_UNROLL
    for (u32 at = Warp::index() * stride; at < piece.bytes || done.units != 0; at += Warp::count() * stride) {
      const Span span{at, at < piece.bytes ? lesser(piece.bytes - at, stride) / kUnitBytes : 0};
      // If the fusion adds it, the last is the output as it was.
      Lanes in[kSources + Fusion::kAddsOutput];
      typename Reducer::State states[kSources == WEFT_BATCH_RANKS ? Lanes::kSlots : 1];
      const bool moved = eachBatch<kSources>([&](u32 first) {
        // The bay that the rank's own input would take is free for what it sends.
        const u32 bay = kSources == 1 ? 0 : args_.rank - first;
        const Span sent = bay < kSources ? done : Span{};
        if (!exchange<kSources, kRanks>(port, piece, in, first, span, out, bay, sent)) return false;
        // g++ vectorises the sum only if it knows the count.
        if (WEFT_CPU && args_.ranks == kSources) {
          reduce<kSources>(states, out, in, span.units, 0, kSources);
        } else if (span.units != 0) {
          reduce<kSources>(states, out, in, span.units, first, args_.ranks);
        }
        return true;
      });
      if (!moved) return false;
      out.store(Local(args_.output) + (piece.inOutput + at), span.units);
      done = {at, scatters() ? 0 : span.units};
    }
    return true;
  }

  // Reads a span of a batch of ranks' inputs, and sends another of the output to every peer.
  template <u32 kSources, u32 kRanks, u32 kDepth>
  WEFT_FN bool exchange(Port& port, const Piece& piece, Block<kDepth>* in, u32 first, Span read,
                        const Block<kDepth>& out, u32 bay, Span sent) const {
    if (WEFT_STAGED && (read.units | sent.units) == 0) return true;
    const u64 offset = piece.inInput + read.at;
    const Local own = Local(args_.input) + offset;
    const auto inputOf = [&](u32 i) { return endpointsOf(args_).at(first + i, args_.input_offset + offset); };
    const auto isOwn = [&](u32 i) { return kSources == 1 || first + i == args_.rank; };
    u32 units[kSources];
    WEFT_UNROLL
    for (u32 i = 0; i < kSources; ++i) {
      in[i].clear();
      units[i] = port.preload(isOwn(i), own, in[i], first + i < args_.ranks ? read.units : 0);
    }
    if constexpr (Fusion::kAddsOutput) {
      in[kSources].clear();
      in[kSources].load(Local(args_.output) + offset, read.units);
    }
    const auto fetch = [&] {
      WEFT_NO_UNROLL
      for (u32 i = 0; i < lesser(kSources, args_.ranks - first); ++i) {
        if (!isOwn(i)) port.template fetch<kDepth>(i, inputOf(i), read.units);
      }
    };
    const auto take = [&] {
      if (read.units == 0) return;
      WEFT_UNROLL
      for (u32 i = 0; i < kSources; ++i) port.takeOr(isOwn(i), own, in[i], i, inputOf(i), units[i]);
    };
    const auto send = [&] {
      if (sent.units == 0) return;
      eachBatch<kRanks>([&](u32 near) {
        WEFT_UNROLL
        for (u32 i = 0; i < kRanks; ++i) {
          const u32 distance = near + i;
          port.send(endpointsOf(args_).at(after(distance), args_.output_offset + piece.inOutput + sent.at),
                    out, distance != 0 && distance < args_.ranks ? sent.units : 0, bay);
        }
        return true;
      });
    };
    return port.exchanging(out, bay, sent.units, fetch, take, send);
  }

  // Adds a batch to the states, and after the last batch sets `out`.
  template <u32 kSources, u32 kDepth>
  WEFT_FN void reduce(typename Reducer::State* states, Block<kDepth>& out, const Block<kDepth>* in, u32 count,
                      u32 first, u32 ranks) const {
    constexpr bool kBatched = kSources == WEFT_BATCH_RANKS;
    const Reducer reducer(args_);
    Block<kDepth>::eachSlot(count, [&](u32 slot) {
      Unit units[kSources];
      WEFT_UNROLL
      for (u32 i = 0; i < kSources; ++i) units[i] = in[i].slots[slot];
      auto state = kBatched && first != 0 ? states[slot] : reducer.start();
      reducer.fold(state, units, ranks - first, 0);
      if (kBatched && first + kSources < ranks) {
        states[slot] = state;
        return;
      }
      if constexpr (Fusion::kAddsOutput) addTerm(reducer, state, in[kSources].slots[slot]);
      out.slots[slot] = kSources == 1 ? units[0] : reducer.result(state);
    });
  }

  const weft_args& args_;
};

}  // namespace weft::kernels
