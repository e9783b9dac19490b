// How a communicator's ranks are addressed. Each has one endpoint, and an offset means the same in all.
#pragma once

#include "weft/memory.cuh"

namespace weft {

// What the hardware does itself. The header emulates the first two where it does not.
enum Capability : u32 {
  kHardwareMulticast = 1,
  kHardwareCounting = 2,
  kOwnAccess = 4,        // a rank may address its own endpoint
  kPcie = 8,             // the links have no atomics, and only 8 bytes arrive whole
  kMulticastAsked = 16,  // a Context's reservation has Needs.Multicast
};

// One offset in the endpoint of every rank of the caller's multicast group, the caller's included.
class Multicast {
 public:
  WEFT_FN explicit Multicast(u64 offset) : offset_(offset) {}

  WEFT_FN Multicast operator+(u64 bytes) const { return Multicast(offset_ + bytes); }
  WEFT_FN u64 offset() const { return offset_; }

 private:
  u64 offset_;
};

// The host fills it in. On mapped, base and multicast are addresses, and rank r's memory starts
// r << shift past base. Elsewhere they are the ids of rank 0's endpoint and of this rank's multicast one.
struct Endpoints {
  u64 base, multicast;
  u32 shift, ranks, rank, capabilities;

  WEFT_FN bool has(Capability capability) const { return capabilities & capability; }

  // A multicast reaches the ranks from the first up to the end. The top two bytes of capabilities hold them,
  // and are zero if it reaches all.
  WEFT_FN u32 multicastFirst() const { return capabilities >> 16 & 0xff; }
  WEFT_FN u32 multicastEnd() const { return capabilities >> 24 ? capabilities >> 24 : ranks; }

  WEFT_FN Remote at(u32 peer, u64 offset) const {
    return Remote(start(base) + (u64{peer} << offsetBits()) + offset);
  }

  WEFT_FN static Multicast everyone(u64 offset) { return Multicast(offset); }

  // Another offset in the endpoint that a place lies in.
  WEFT_FN Remote beside(Remote place, u64 offset) const {
    return at(static_cast<u32>((place.handle() - start(base)) >> offsetBits()), offset);
  }

  // The same offset in the endpoint of so many ranks later.
  WEFT_FN Remote beyond(Remote place, u32 ranks) const { return place + ranks * (u64{1} << offsetBits()); }

  // The operand of a multimem instruction. It needs kHardwareMulticast.
  WEFT_FN Remote multimem(Multicast place) const { return Remote(start(multicast) + place.offset()); }

 private:
  WEFT_FN u32 offsetBits() const { return WEFT_MAPPED ? shift : kEndpointShift; }
  WEFT_FN static u64 start(u64 addressOrId) {
    return WEFT_MAPPED ? addressOrId : addressOrId << kEndpointShift;
  }
};

}  // namespace weft
