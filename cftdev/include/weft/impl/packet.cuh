// How a packet lies in memory. Kernels see 12 bytes of data, and then a flag in the last word.
//
// Over PCIe only 8 bytes are sure to arrive whole, so there a packet is split: each half has 6 bytes of data
// and a 16-bit flag. It is encoded where it is stored and decoded where it is polled. A protocol needs only
// to pass its flags through toFlag, and to keep a value that it overwrites under one flag in the first 6
// bytes.
#pragma once

#include "weft/base.cuh"
#include "weft/coop.cuh"

namespace weft::impl {

WEFT_FN bool splitsPackets() {
#if WEFT_CPU
  return cpu::machine->splitsPackets;
#else
  return WEFT_SPLIT_PACKETS;
#endif
}

// What a split packet has for a flag while its halves differ. No sender uses it.
constexpr u32 kTornFlag = 1u << 16;

WEFT_FN u32 toFlag(u32 number) { return splitsPackets() ? number % kTornFlag : number; }

// A number of calls or rounds that depends on how many values a flag has, given that for 32-bit flags.
WEFT_FN u32 flagPeriod(u32 period) { return splitsPackets() ? period / kTornFlag : period; }

WEFT_FN Unit encodePacket(const Unit& packet) {
  if (!splitsPackets()) return packet;
  const u32 shared = packet.words[1], flag = packet.words[3] << 16;
  return {packet.words[0], (shared & 0xffff) | flag, packet.words[2], shared >> 16 | flag};
}

WEFT_FN Unit decodePacket(const Unit& stored) {
  if (!splitsPackets()) return stored;
  const u32 low = stored.words[1], high = stored.words[3];
  return {stored.words[0], (low & 0xffff) | high << 16, stored.words[2],
          (low ^ high) >> 16 == 0 ? low >> 16 : kTornFlag};
}

}  // namespace weft::impl
