// Transfers between shared memory and endpoints, in CFT's shape.
//
// A Queue<Coop> belongs to one group of threads (Thread, Warp or Cta). Every member makes every
// call, with equal arguments. Addresses and sizes are multiples of 16 bytes.
//
//   Queue(barrier, watch)        barrier: 16 bytes of shared memory, the queue's until close()
//   handOver()                   after threads used shared memory, before a put from it or a get into it
//   put(to, from, bytes)
//   putMasked(to, from, mask)    one unit; bit i of the mask selects byte i
//   get(to, from, bytes)
//   flushShared()                returns when the sources of earlier puts may be overwritten
//   flush()                      returns when earlier transfers are complete; false if the rank has failed
//   close()                      flushes and retires the barrier; due before the CTA ends
//
// Transfers are not ordered among themselves until a flush. The queue keeps within the hardware's
// limit on bytes in flight by flushing on its own.
#pragma once

#include "weft/base.cuh"

namespace weft {

constexpr u32 kQueueBytes = 16;

// A barrier phase counts a put's units and a get's bytes, up to this many in all.
constexpr u32 kMaxPhaseTx = (1u << 20) - 1;

}  // namespace weft

#if WEFT_MAPPED
#include "weft/impl/queue_mapped.cuh"
#else
#include "weft/impl/queue_fabric.cuh"
#endif
