// What CFT's instructions demand and do, whether or not the checking model is running them.
#pragma once

#include <cstring>

#include "endpoints.h"
#include "scheduler.h"

namespace weft::cpu {

// The eight bytes of an mbarrier.
struct Barrier {
  i32 tx;
  u32 arrivals : 9;
  u32 awaited : 9;
  u32 phase : 1;

  bool advanceIfDone() {
    if (awaited != 0 || tx != 0) return false;
    awaited = arrivals;
    phase ^= 1;
    return true;
  }
};
static_assert(sizeof(Barrier) == 8);

inline bool fetches(const Operation& operation) {
  return operation.kind == Operation::Kind::kGet || operation.kind == Operation::Kind::kPullRed;
}

// What an operation credits its barrier with.
inline i32 txOf(const Operation& operation) {
  return fetches(operation) ? operation.bytes : operation.bytes / kUnitBytes;
}

inline u64 wordAt(const u8* at) {
  u64 word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

// Carries out a put or red for some of its units.
inline void deliver(const Operation& operation, u8* to, const u8* from, u32 bytes) {
  if (operation.kind == Operation::Kind::kRed) {
    for (u32 at = 0; at < bytes; at += sizeof(u64)) {
      u64* const word = reinterpret_cast<u64*>(to + at);
      u64 seen = __atomic_load_n(word, __ATOMIC_RELAXED);
      while (!__atomic_compare_exchange_n(word, &seen, operation.combine(seen, wordAt(from + at)), true,
                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      }
    }
  } else if (operation.mask != Operation::kWholeUnit) {
    for (u32 at = 0; at < bytes; ++at) {
      if (operation.mask >> at % kUnitBytes & 1) to[at] = from[at];
    }
  } else {
    putUnits(to, from, bytes);
  }
}

// Carries out a get, or one rank's part of a pullRed. Rounding after every rank is as narrow as the
// hardware may be.
inline void fetch(const Operation& operation, u8* to, const u8* from, u32 bytes, bool firstRank) {
  if (firstRank) return copyUnits(to, from, bytes, from);
  for (u32 at = 0; at < bytes; at += sizeof(u64)) {
    const u64 word = operation.combine(wordAt(to + at), wordAt(from + at));
    std::memcpy(to + at, &word, sizeof word);
  }
}

// Each member stops the grid if a precondition does not hold.
class Instructions : public Scheduler {
 protected:
  static constexpr i32 kMaxTx = (1 << 20) - 1;

  explicit Instructions(const Launch& launch) : Scheduler(launch), endpoints_(EndpointTable::snapshot()) {}
  ~Instructions() = default;

  struct Reach {
    u32 first, last;
  };

  // Returns the unicast endpoints that the operation reaches.
  Reach validate(const Operation& operation, Site site) {
    constexpr u32 kCounterAlignment = 256;
    if ((operation.offset | operation.bytes | (operation.shared - shared)) % kUnitBytes != 0)
      fault(rule::kAlignment, site, "a transfer's size and addresses must be multiples of 16");
    if (!inShared(operation.shared, operation.bytes))
      fault(rule::kOutOfRange, site, "a transfer leaves the CTA's shared memory");
    barrierAt(operation.barrier, site);
    if (operation.counter != Operation::kNoCounter) {
      if (operation.counter % kCounterAlignment != 0)
        fault(rule::kCounter, site, "a counter must be aligned to 256 bytes");
      if (operation.counter - operation.offset < operation.bytes)
        fault(rule::kCounter, site, "a counter must lie outside its transfer's data");
    }
    const u32 members = endpoints_->members(operation.endpoint);
    if (operation.multimem != (members != 0)) {
      fault(rule::kEndpointKind, site,
            "multimem forms take a multicast endpoint, and the others a unicast one");
    }
    if (!operation.multimem) return {operation.endpoint, operation.endpoint};
    if (endpoints_->excludes(operation.endpoint, operation.offset))
      fault(rule::kOutOfRange, site, "the memory at offset %llu has no multicast", operation.offset);
    const u32 first = endpoints_->endpoints[operation.endpoint]->firstMember;
    return {first, first + members - 1};
  }

  EndpointTable::Place bound(u32 endpoint, u64 offset, u64 bytes, Site site) {
    const EndpointTable::Place place = endpoints_->find(endpoint, offset, bytes);
    if (!place.memory) {
      fault(rule::kOutOfRange, site, "%llu bytes at offset %llu of endpoint %u are not bound", bytes, offset,
            endpoint);
    }
    return place;
  }

  EndpointTable::Place counterOf(const Operation& operation, u32 endpoint, Site site) {
    if (operation.counter == Operation::kNoCounter) return {};
    return bound(endpoint, operation.counter, sizeof(u64), site);
  }

  Barrier& barrierAt(u8* at, Site site) {
    if (!inShared(at, sizeof(Barrier)) || (at - shared) % sizeof(Barrier) != 0)
      fault(rule::kBarrier, site, "a barrier must be 8 aligned bytes of the CTA's shared memory");
    return *reinterpret_cast<Barrier*>(at);
  }

  Barrier fresh(u32 arrivals, Site site) {
    constexpr u32 kMaxArrivals = 511;
    if (arrivals < 1 || arrivals > kMaxArrivals)
      fault(rule::kBarrier, site, "a barrier takes 1 to 511 arrivals, not %u", arrivals);
    return {0, arrivals, arrivals, 0};
  }

  void arrive(Barrier& barrier, u32 expectedTx, Site site) {
    if (barrier.awaited == 0) fault(rule::kBarrier, site, "a barrier got more arrivals than it takes");
    barrier.tx += static_cast<i32>(expectedTx);
    limit(barrier.tx, site);
    --barrier.awaited;
  }

  void limit(i64 tx, Site site) {
    if (tx > kMaxTx || tx < -kMaxTx)
      fault(rule::kInFlightLimit, site, "too many bytes in flight in one barrier phase");
  }

  std::shared_ptr<const EndpointTable> endpoints_;
};

// Without the model, a barrier's whole state is in its shared memory.
class Unchecked : public Instructions {
 public:
  // A submit has read its sources when it returns.
  void waitReads(Site) override {}

  void barrierInit(u8* at, u32 arrivals, Site site) override { barrierAt(at, site) = fresh(arrivals, site); }

  void barrierArrive(u8* at, u32 expectedTx, Site site) override {
    Barrier& barrier = barrierAt(at, site);
    arrive(barrier, expectedTx, site);
    barrier.advanceIfDone();
  }

  Phase barrierTest(u8* at, u32 parity, Site site) override {
    return {barrierAt(at, site).phase != parity, false, 0};
  }

  void barrierRetire(u8* at, Site site) override { barrierAt(at, site) = {}; }

 protected:
  using Instructions::Instructions;
  ~Unchecked() = default;
};

std::string describe(const Violation&);

}  // namespace weft::cpu
