// Kernels that use a Queue. Every group has a lane of its own in shared memory and in the endpoint.
#pragma once

#include "common.cuh"

namespace specimens {

constexpr u32 kLaneBytes = 256;

template <class Coop>
struct Lane {
  explicit Lane(const Args& args)
      : offset(threadInGrid() / Coop::size() * kLaneBytes),
        data(Shared::base() + Cta::rank() / Coop::size() * (kLaneBytes + kQueueBytes)),
        queue(data + kLaneBytes, args.endpoints(), args.watcher()) {}

  // The group copies its lane of `out` to shared memory, or back.
  void load(const Args& args) {
    for (u32 at = Coop::rank(); at < kLaneBytes; at += Coop::size()) {
      (data + at).store((Local(args.out) + offset + at).load<u8>());
    }
    queue.handOver();
  }

  void store(const Args& args) const {
    for (u32 at = Coop::rank(); at < kLaneBytes; at += Coop::size()) {
      (Local(args.out) + offset + at).store((data + at).load<u8>());
    }
  }

  // A failure is in the watch's error word.
  void close() { static_cast<void>(queue.close()); }

  u32 offset;
  Shared data;
  Queue<Coop> queue;
};

// Puts a lane in two phases, and spoils the source as soon as that is allowed.
template <class Coop>
void put(const Args& args) {
  Lane<Coop> lane(args);
  lane.load(args);
  lane.queue.put(args.at(lane.offset), lane.data, kUnitBytes);
  if (!lane.queue.flush()) return;
  lane.queue.put(args.at(lane.offset + kUnitBytes), lane.data + kUnitBytes, kLaneBytes - kUnitBytes);
  lane.queue.flushSmem();
  (lane.data + kUnitBytes).store(Unit{});
  lane.close();
}

template <class Coop>
void get(const Args& args) {
  Lane<Coop> lane(args);
  lane.queue.get(lane.data, args.at(lane.offset), kLaneBytes);
  if (lane.queue.flush()) lane.store(args);
  lane.close();
}

// Puts every unit under the mask n.
template <class Coop>
void putMasked(const Args& args) {
  Lane<Coop> lane(args);
  lane.load(args);
  for (u32 at = 0; at < kLaneBytes; at += kUnitBytes) {
    lane.queue.putMasked(args.at(lane.offset + at), lane.data + at, args.n);
  }
  lane.close();
}

// All groups share the counter at offset n.
template <class Coop>
void putCounted(const Args& args) {
  Lane<Coop> lane(args);
  lane.load(args);
  lane.queue.putCounted(args.at(lane.offset), args.n, lane.data, kLaneBytes);
  lane.close();
}

// Gets a lane n times without asking for a flush in between.
template <class Coop>
void flood(const Args& args) {
  Lane<Coop> lane(args);
  for (u64 i = 0; i < args.n; ++i) lane.queue.get(lane.data, args.at(lane.offset), kLaneBytes);
  if (lane.queue.flush()) lane.store(args);
  lane.close();
}

// Puts a 7 at the address n, and reports what it sees there before and after the flush, as two digits.
inline void peek(const Args& args) {
  Lane<Thread> lane(args);
  lane.data.store(Unit{{7, 0, 0, 0}});
  lane.queue.handOver();
  lane.queue.put(args.at(0), lane.data, kUnitBytes);
  const u32 before = Local(args.n).load<u32>();
  lane.close();
  report(args, 10 * before + Local(args.n).load<u32>());
}

}  // namespace specimens
