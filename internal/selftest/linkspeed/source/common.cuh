// What the two kernels of "weft bench p2p" share. p2p.go mirrors the structs.
#pragma once

#include "weft/cft.cuh"

namespace weft::p2p {

constexpr u32 kMaxLanes = 15;
constexpr u32 kThreads = 256;
constexpr u32 kSharedBytes = 34 << 10;

enum class Action : u32 { kMeet, kPing, kPong, kFill, kPut, kGet, kVerify };

// A rank's way to one peer. Peers may be in different heaps, so each lane has its own endpoints.
struct Lane {
  Endpoints endpoints;
  u64 local;   // the address of this rank's payload or flag
  u64 offset;  // of the peer's, in its endpoint
  u64 sentSeed, expectedSeed;
  u64 peer;

  WEFT_FN Remote remote() const { return endpoints.at(static_cast<u32>(peer), offset); }
};

// What a CTA tells the host.
struct Record {
  u64 start, stop;
  // Matches are counted and not differences, so that a launch which did nothing cannot pass.
  u64 matches;
};

struct Args {
  Watch watch;
  u64 records;  // pinned: one for each CTA
  u64 count;    // a payload's units, or the timed round trips
  Action action;
  u32 laneCount;
  Lane lanes[kMaxLanes];

  WEFT_FN const Lane& lane() const { return lanes[Cta::index() % laneCount]; }

  WEFT_FN void record(u64 start, u64 stop, u64 matches) const {
    const Local own = Local(records) + Cta::index() * sizeof(Record);
    own.post(start);
    (own + sizeof(u64)).post(stop);
    (own + 2 * sizeof(u64)).post(matches);
  }
};

// Each half is one to one in its argument, so a stale or misplaced unit never matches.
WEFT_FN UnitHalves payload(u64 position) {
  const u64 mixed = position * 0x9e3779b97f4a7c15;
  return {mixed ^ mixed >> 32, ~mixed ^ mixed << 29};
}

WEFT_FN u64 nanoseconds() {
#if WEFT_CPU
  return cpu::machine->nanoseconds();
#else
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
#endif
}

}  // namespace weft::p2p
