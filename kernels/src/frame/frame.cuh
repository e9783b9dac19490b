// The start of a CTA's shared memory, where its warps leave what they learn of the call.
#pragma once

#include "src/frame/ledger.cuh"
#include "src/frame/sequencer.cuh"

namespace weft::kernels {

struct Frame {
  // What the ranks' offers of a direct plan came to.
  enum Verdict : u32 { kSamePlaces, kOtherPlaces, kDeclined };

  WEFT_FN static Shared ticket() { return Shared::base(); }
  WEFT_FN static Shared status() { return ticket() + sizeof(u64); }
  WEFT_FN static Shared start() { return Shared::base() + 16; }    // a Ledger::Start
  WEFT_FN static Shared leaving() { return Shared::base() + 32; }  // see Sequencer::leavingShare
  WEFT_FN static Shared verdict() { return Shared::base() + 40; }
  WEFT_FN static Shared piece() { return Shared::base() + 48; }  // see Direct
  WEFT_FN static Shared header(u32 packet) { return Shared::base() + (64 + packet * kUnitBytes); }

  // In a direct plan, the handles of a rank's input and then of its output.
  WEFT_FN static Shared places(u32 rank) { return Shared::base() + (128 + rank * kUnitBytes); }
  WEFT_FN static Remote inputOf(u32 rank) { return Remote(places(rank).load<u64>()); }
  WEFT_FN static Remote outputOf(u32 rank) { return Remote((places(rank) + sizeof(u64)).load<u64>()); }

  WEFT_FN static void setPlaces(const weft_args& args, u32 rank, u64 input, u64 output) {
    const u64 start = endpointsOf(args).at(rank, 0).handle();
    places(rank).store(bitCast<Unit>(UnitHalves{start + input, start + output}));
  }

  WEFT_FN static bool isDeclined() { return verdict().load<u32>() == kDeclined; }
};

}  // namespace weft::kernels
