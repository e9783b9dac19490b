// One end of a transfer between two ranks, as one CTA sees it.
//
// Both ends send a call header, whose flag is the transfer's number, and neither ends before it has compared
// them. So neither is ever more than a transfer ahead, and two places for headers are enough.
//
// Each channel has a ring of mailboxes at the receiver. Each end signals its progress: the tiles that it has
// ever moved through them. The sender's announces data, and the receiver's is a credit. The counts may wrap.
#pragma once

#include "src/calls/sendrecv_args.h"
#include "src/frame/execute.cuh"

namespace weft::kernels {

// Where a side begins.
struct alignas(kUnitBytes) SideStart {
  u64 ticket, progress;
};

enum class SideState : u8 { kWaiting, kReady, kEnded, kDisagreed };

// The part of a message that a channel moves in one round.
struct SideTile {
  u64 offset;
  u32 bytes;
};

// Every thread has a copy, and advances it alike.
template <weft_direction kSide>
class Side {
 public:
  struct News {
    Unit header;
    u64 progress;
  };

  // `start` holds what begin() returned.
  WEFT_FN Side(const weft_sendrecv_args& args, Shared start) : args_(args), start_(start) {}

  WEFT_FN const weft_side& spec() const { return args_.sides[kSide]; }
  WEFT_FN bool hasPeer() const { return spec().peer != args_.common.rank; }
  WEFT_FN bool hasTiles() const { return round_ < rounds(); }

  // One thread of each CTA calls it. A launch adds WEFT_MAX_CHANNELS to the ticket in all, so its CTAs
  // get the same number in whatever order they come.
  WEFT_FN SideStart begin() const {
    if (!hasPeer()) return {};
    const u32 share = Cta::index() == 0 ? WEFT_MAX_CHANNELS - (Cta::count() - 1) : 1;
    const Local ticket = Local(args_.common.state) + spec().counts;
    return {ticket.fetchAdd(share), (ticket + (1 + Cta::index()) * sizeof(u64)).fetchAdd(rounds())};
  }

  // It takes no branch, so that both sides' polls are in flight together.
  WEFT_FN News poll() const {
    const Unit header = (signalSlot(0) + headerAt()).pollUnit();
    const Unit tiles = (signalSlot(Cta::index()) + WEFT_SENDRECV_PEER_PROGRESS).pollUnit();
    return {header, u64{tiles.words[1]} << 32 | tiles.words[0]};
  }

  // A sender fills free slots before it has heard anything, but a receiver takes nothing unchecked.
  WEFT_FN SideState judge(const News& news) const {
    if (!hasPeer()) return SideState::kEnded;
    const bool heard = news.header.words[3] == header().words[3];
    if (heard && !impl::sameArguments(news.header, header())) return SideState::kDisagreed;
    if (!hasTiles()) return heard ? SideState::kEnded : SideState::kWaiting;
    // The ends are at most a ring apart, and only the low bytes of a count are sure to arrive together.
    const i64 lead = static_cast<i32>(news.progress - progress());
    const bool ready = kSide == WEFT_SENDING ? lead > -i64{args_.slots} : heard && lead > 0;
    return ready ? SideState::kReady : SideState::kWaiting;
  }

  WEFT_FN SideTile tile() const {
    const u64 offset = lesser((round_ * spec().channels + Cta::index()) * spec().tile_bytes, spec().bytes);
    return {offset, static_cast<u32>(lesser<u64>(spec().bytes - offset, spec().tile_bytes))};
  }

  // Where that tile passes through, as an offset in the receiver's endpoint.
  WEFT_FN u32 slot() const {
    const u32 index = static_cast<u32>(progress()) & (args_.slots - 1);
    return spec().mail + (Cta::index() * args_.slots + index) * args_.slot_bytes;
  }

  WEFT_FN void advance() { ++round_; }

  // The sides signal through different warps, so that their fences run side by side.
  WEFT_FN static bool signals() { return Warp::index() == (kSide == WEFT_SENDING ? 0 : Warp::count() - 1); }

  // If either fails it has recorded its fault, which the next wait or the end of the kernel finds.
  WEFT_FN void sendHeader(Port& port) const {
    if (hasPeer() && Cta::index() == 0 && signals()) send(port, headerAt(), header());
  }

  WEFT_FN void signalProgress(Port& port) const {
    const u64 reached = progress();
    send(port, Cta::index() * WEFT_SENDRECV_SLOT_BYTES + WEFT_SENDRECV_PEER_PROGRESS,
         Unit{static_cast<u32>(reached), static_cast<u32>(reached >> 32), 0, 0});
  }

  WEFT_FN void describe(const impl::Report& report) const {
    if (!hasPeer()) return;
    const Unit own = header();
    report.setSide(kSide, number(), spec().peer);
    report.setPacket(2 * kSide, 0, own, own.words[3]);
    report.setPacket(2 * kSide + 1, 0, poll().header, own.words[3]);
  }

 private:
  WEFT_FN u64 rounds() const { return Cta::index() < spec().channels ? spec().rounds : 0; }
  // Read from shared memory each time, to leave the registers to the data.
  WEFT_FN u64 number() const { return start_.load<SideStart>().ticket / WEFT_MAX_CHANNELS + 1; }
  WEFT_FN u64 progress() const { return start_.load<SideStart>().progress + round_; }
  WEFT_FN u32 headerAt() const { return WEFT_SENDRECV_HEADERS + static_cast<u32>(number() % 2) * kUnitBytes; }

  WEFT_FN Unit header() const {
    return {spec().header[0], spec().header[1], spec().header[2], impl::toFlag(static_cast<u32>(number()))};
  }

  WEFT_FN Local signalSlot(u32 channel) const {
    return Local(args_.common.home) + (spec().signals + channel * WEFT_SENDRECV_SLOT_BYTES);
  }

  WEFT_FN void send(Port& port, u32 offset, Unit packet) const {
    port.sendToEach<1>(
        1, [&](u32) { return endpointsOf(args_.common).at(spec().peer, spec().peer_signals + offset); },
        [&](u32) { return packet; });
  }

  const weft_sendrecv_args& args_;
  Shared start_;
  u64 round_ = 0;
};

}  // namespace weft::kernels
