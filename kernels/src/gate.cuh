// The gate numbers a rank's calls as they run, and notices two launches that overlap.
//
// Every CTA adds its launch's share on entering and on leaving, except that CTA 0 leaves with
// whatever makes the launch's total 2^56, which carries into the call number. In between, the low
// bits hold plus or minus a small multiple of the share, and name that multiple in their last ten.
// A CTA that finds anything else has met another launch. This costs one atomic's latency a call.
#pragma once

#include "src/args.h"
#include "weft/cft.cuh"

namespace weft::kernels {

#define WEFT_FIELD(base, type, field) (Local(base) + static_cast<u64>(WEFT_OFFSET(type, field)))
#if WEFT_CPU
#define WEFT_OFFSET(type, field) __builtin_offsetof(type, field)
#else
#define WEFT_OFFSET(type, field) reinterpret_cast<u64>(&static_cast<type*>(nullptr)->field)
#endif

WEFT_FN Watch watchOf(const weft_args& args) {
  return {WEFT_FIELD(args.report, weft_report, orders).address(),
          WEFT_FIELD(args.control, weft_control, verdict).address(), args.home + args.alarm};
}

// One thread of each CTA uses it.
class Gate {
 public:
  struct alignas(WEFT_FRAME_BYTES) Ticket {
    u64 call;
    enum : u32 { kAdmitted, kFailedBefore, kOverlapped } status;
  };

  WEFT_FN static Ticket enter(const weft_args& args) {
    const u64 gate = WEFT_FIELD(args.control, weft_control, gate).fetchAdd(share(args));
    const u64 near = WEFT_FIELD(args.control, weft_control, next_call).poll();
    const u64 verdict = WEFT_FIELD(args.control, weft_control, verdict).poll();
    const u64 stopped = WEFT_FIELD(args.control, weft_control, stopped).poll();

    // CTA 0 may have left already, so the full number is only near; the gate's bits are exact.
    const u64 call = near + static_cast<signed char>((gate >> WEFT_GATE_SHIFT) - near);
    if (verdict | stopped) return {call, Ticket::kFailedBefore};
    const i64 inside = static_cast<i64>(gate << (64 - WEFT_GATE_SHIFT)) >> (64 - WEFT_GATE_SHIFT);
    const u64 magnitude = inside < 0 ? -inside : inside;
    return {call, magnitude == magnitude % kMultiples * share(args) ? Ticket::kAdmitted : Ticket::kOverlapped};
  }

  WEFT_FN static void leave(const weft_args& args, u64 call) {
    const bool closes = Cta::index() == 0;
    if (closes) WEFT_FIELD(args.control, weft_control, next_call).post(call + 1);
    const u64 rest = (1ull << WEFT_GATE_SHIFT) - (2 * Cta::count() - 1) * share(args);
    WEFT_FIELD(args.control, weft_control, gate).fetchAdd(closes ? rest : share(args));
  }

 private:
  static constexpr u32 kMultiples = 1024;
  static_assert(2 * WEFT_MAX_CHANNELS <= kMultiples);

  // The grid's id tells apart two instances of one captured launch.
  WEFT_FN static u64 share(const weft_args& args) {
    return u64{args.launch_id * 0x9e3779b1u + static_cast<u32>(Grid::id())} * kMultiples + 1;
  }
};

}  // namespace weft::kernels
