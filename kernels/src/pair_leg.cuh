// One end of a transfer between two ranks, as one CTA sees it.
//
// Both ends say hello, with the transfer's number and terms, and neither ends before it has compared
// them. So neither is ever more than a transfer ahead, and two places for hellos are enough.
//
// Each channel has a ring of slots at the receiver, and each end a mark: the tiles that it has ever
// moved through them. The sender's mark announces data, and the receiver's is a credit. Marks may wrap.
#pragma once

#include "src/gate.cuh"
#include "src/pair_args.h"

namespace weft::kernels::pair {

// Where a leg begins.
struct alignas(kUnitBytes) LegStart {
  u64 ticket, mark;
};

enum class LegState : u8 { kWaiting, kReady, kEnded, kDisagreed };

// The part of a message that a channel moves in one round.
struct LegTile {
  u64 offset;
  u32 bytes;
};

// Every thread has a copy, and advances it alike.
template <weft_side kSide>
class Leg {
 public:
  struct Hello {
    u64 number, terms;
  };
  struct News {
    Hello hello;
    u64 mark;
  };

  // `start` holds what begin() returned.
  WEFT_FN Leg(const weft_pair_args& args, Shared start) : args_(args), start_(start) {}

  WEFT_FN const weft_leg& spec() const { return args_.legs[kSide]; }
  WEFT_FN bool hasPeer() const { return spec().peer != args_.common.rank; }
  WEFT_FN bool hasTiles() const { return round_ < rounds(); }

  // One thread of each CTA calls it. A launch adds WEFT_MAX_CHANNELS to the ticket in all, so its CTAs
  // get the same number in whatever order they come.
  WEFT_FN LegStart begin() const {
    if (!hasPeer()) return {};
    const u32 share = Cta::index() == 0 ? WEFT_MAX_CHANNELS - (Cta::count() - 1) : 1;
    return {(desk(0) + WEFT_PAIR_TICKET).fetchAdd(share),
            (desk(Cta::index()) + WEFT_PAIR_OWN_MARK).fetchAdd(rounds())};
  }

  // It takes no branch, so that both legs' polls are in flight together.
  WEFT_FN News poll() const {
    const Unit hello = (desk(0) + helloAt()).pollUnit();
    const Unit mark = (desk(Cta::index()) + WEFT_PAIR_PEER_MARK).pollUnit();
    return {bitCast<Hello>(hello), u64{mark.words[1]} << 32 | mark.words[0]};
  }

  // A sender fills free slots before it has heard anything, but a receiver takes nothing unchecked.
  WEFT_FN LegState judge(const News& news) const {
    if (!hasPeer()) return LegState::kEnded;
    const bool heard = news.hello.number == number();
    if (heard && news.hello.terms != spec().terms) return LegState::kDisagreed;
    if (!hasTiles()) return heard ? LegState::kEnded : LegState::kWaiting;
    const i64 lead = static_cast<i64>(news.mark - mark());
    const bool ready = kSide == WEFT_SENDING ? lead > -i64{args_.slots} : heard && lead > 0;
    return ready ? LegState::kReady : LegState::kWaiting;
  }

  WEFT_FN LegTile tile() const {
    const u64 offset = lesser((round_ * spec().channels + Cta::index()) * spec().tile_bytes, spec().bytes);
    return {offset, static_cast<u32>(lesser<u64>(spec().bytes - offset, spec().tile_bytes))};
  }

  // Where that tile passes through, as an offset in the receiver's endpoint.
  WEFT_FN u32 slot() const {
    const u32 index = static_cast<u32>(mark()) & (args_.slots - 1);
    return spec().mail + (Cta::index() * args_.slots + index) * args_.slot_bytes;
  }

  WEFT_FN void advance() { ++round_; }

  // The legs speak through different warps, so that their fences run side by side.
  WEFT_FN static bool speaks() { return Warp::index() == (kSide == WEFT_SENDING ? 0 : Warp::count() - 1); }

  // If either fails it has recorded its fault, which the next wait or the end of the kernel finds.
  WEFT_FN void sayHello(Port& port, const Endpoints& endpoints) const {
    if (!hasPeer() || Cta::index() != 0 || !speaks()) return;
    say(port, endpoints, helloAt(), bitCast<Unit>(Hello{number(), spec().terms}));
  }

  WEFT_FN void raiseMark(Port& port, const Endpoints& endpoints) const {
    const u64 reached = mark();
    say(port, endpoints, Cta::index() * WEFT_PAIR_DESK_BYTES + WEFT_PAIR_PEER_MARK,
        Unit{static_cast<u32>(reached), static_cast<u32>(reached >> 32), 0, 0});
  }

  WEFT_FN weft_leg_report report() const {
    if (!hasPeer()) return {};
    const Hello theirs = poll().hello;
    return {number(), spec().terms, theirs.terms, spec().peer, theirs.number == number()};
  }

 private:
  WEFT_FN u64 rounds() const { return Cta::index() < spec().channels ? spec().rounds : 0; }
  // Read from shared memory each time, to leave the registers to the data.
  WEFT_FN u64 number() const { return start_.load<LegStart>().ticket / WEFT_MAX_CHANNELS + 1; }
  WEFT_FN u64 mark() const { return start_.load<LegStart>().mark + round_; }
  WEFT_FN u32 helloAt() const { return WEFT_PAIR_HELLOS + static_cast<u32>(number() % 2) * kUnitBytes; }

  WEFT_FN Local desk(u32 channel) const {
    return Local(args_.common.home) + (spec().desk + channel * WEFT_PAIR_DESK_BYTES);
  }

  WEFT_FN void say(Port& port, const Endpoints& endpoints, u32 offset, Unit packet) const {
    port.scatterPackets(
        1, [&](u32) { return endpoints.at(spec().peer, spec().peer_desk + offset); },
        [&](u32) { return packet; });
  }

  const weft_pair_args& args_;
  Shared start_;
  u64 round_ = 0;
};

}  // namespace weft::kernels::pair
