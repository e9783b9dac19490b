// The sequencer numbers a rank's calls as they run, and notices two launches that overlap.
//
// Every CTA adds its launch's share on entering and on leaving, except that CTA 0 leaves with
// whatever makes the launch's total 2^56, which carries into the call number. In between, the low
// bits hold plus or minus a small multiple of the share, and name that multiple in their last ten.
// A CTA that finds anything else has met another launch. This costs one atomic's latency a call.
// A launch that takes no number makes its total zero instead.
#pragma once

#include "src/frame/args.h"
#include "weft/cft.cuh"

namespace weft::kernels {

// Offsets in weft_state. NVRTC has no offsetof.
constexpr u64 kErrorAt = impl::RankState::kErrorAt, kNextCallAt = impl::RankState::kNextCallAt,
              kSequencerAt = 56, kArrivalsAt = 64, kFinishedAt = 72;
#if WEFT_CPU
static_assert(kSequencerAt == __builtin_offsetof(weft_state, sequencer));
static_assert(impl::RankState::kPageAt + sizeof(u64) == sizeof(weft_state::words));
static_assert(kArrivalsAt == __builtin_offsetof(weft_state, arrivals));
static_assert(kFinishedAt == __builtin_offsetof(weft_state, finished));
#endif

WEFT_FN Watch watchOf(const weft_args& args) {
  return {args.report, args.state + kErrorAt, args.home + WEFT_PEER_ABORT_AT};
}

WEFT_FN impl::RankState stateOf(const weft_args& args) { return {args.state, args.failures}; }

WEFT_FN Endpoints endpointsOf(const weft_args& args) {
  return {args.endpoint_base, args.multicast, args.endpoint_shift, args.ranks, args.rank, args.capabilities};
}

// One thread of each CTA adds to a word, and the launch adds kMeeting in all. It returns the word's new
// value.
constexpr u64 kMeeting = WEFT_MAX_CHANNELS;
WEFT_FN u64 arriveAt(Local word, Site site = {}) {
  const u64 share = Cta::index() == 0 ? kMeeting + 1 - Cta::count() : 1;
  return word.fetchAdd(share, site) + share;
}

// One thread of each CTA uses it.
class Sequencer {
 public:
  struct alignas(WEFT_FRAME_BYTES) Ticket {
    // A launch that takes no number gets that of the collective before it.
    u64 call;
    // After kFailedNow the fault has been recorded, and the CTA announces it.
    enum : u64 { kAdmitted, kFailedBefore, kFailedNow } status;
  };

  WEFT_FN static Ticket enter(const weft_args& args, bool numbered) {
    if (!numbered) stateOf(args).takeTicket();
    const u64 word = Local(args.state + kSequencerAt).fetchAdd(share(args));
    const u64 near = Local(args.state + kNextCallAt).poll();
    const auto now = stateOf(args).read();

    // CTA 0 may have left already, so the full number is only near; the sequencer's bits are exact.
    const u64 call = near + static_cast<signed char>((word >> WEFT_SEQUENCE_SHIFT) - near) - !numbered;
    const i64 inside = static_cast<i64>(word << (64 - WEFT_SEQUENCE_SHIFT)) >> (64 - WEFT_SEQUENCE_SHIFT);
    const u64 magnitude = inside < 0 ? -inside : inside;
    const bool alone = magnitude == magnitude % kMultiples * share(args);
    if (alone & ((now.error | now.stopped | (now.failures ^ now.failuresSeen)) == 0))
      return {call, Ticket::kAdmitted};

    if (now.error | now.stopped) {
      if (now.stopped == 0 && Watch::faultOf(now.error) == Fault::kOverlap) return {call, Ticket::kFailedNow};
      stateOf(args).skip(now, call);
      return {call, Ticket::kFailedBefore};
    }
    if (alone && !stateOf(args).followsFailure(now)) return {call, Ticket::kAdmitted};
    watchOf(args).fail(alone ? Fault::kFollowsFailure : Fault::kOverlap, args.rank);
    return {call, Ticket::kFailedNow};
  }

  WEFT_FN static void leave(const weft_args& args, u64 call, bool numbered) {
    if (numbered && Cta::index() == 0) Local(args.state + kNextCallAt).post(call + 1);
    const u64 rest = (u64{numbered} << WEFT_SEQUENCE_SHIFT) - (2 * Cta::count() - 1) * share(args);
    Local(args.state + kSequencerAt).fetchAdd(Cta::index() == 0 ? rest : share(args));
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
