// The frame of every call's kernel: it takes its turn among the rank's calls, runs a body, and reports a
// failure.
#pragma once

// Unless they are staged, the collectives make no bulk copies, and their fences can be the lighter for it.
#ifndef WEFT_STAGED
#define WEFT_NO_BULK_COPIES
#endif

#include "src/calls/fused_args.h"
#include "src/frame/channel.cuh"

namespace weft::kernels {

static_assert(kPortBytes == (!WEFT_STAGED ? 0 : kBlockScale > 1 ? WEFT_CPU_PORT_BYTES : WEFT_GPU_PORT_BYTES));

// What a body has unless it says otherwise.
struct DefaultBody {
  using Args = weft_args;
  // Its link to the peers, which sends the call's header and describes a failure.
  using Link = Channel;

  // Whether it can be the launch that follows an offer.
  static constexpr bool kFallsBack = false;
  // Whether it has fallBackAndLeave(args), and so needs no such launch where args.fallback names a body.
  static constexpr bool kHoldsFallbacks = false;

  WEFT_FN static bool takesNumber(const weft_args&) { return true; }
  WEFT_FN static Reach reachOf(const weft_args&) { return Reach::kEager; }
  WEFT_FN void begin() {}
};

// Keeps later kernels from running on what this one has left undone.
WEFT_FN void publishFailure(const weft_args& args, u64 call) {
  const u64 error = Local(watchOf(args).error).poll();
  if (Watch::faultOf(error) == Fault::kOverlap) {
    // The launch that noticed may end later than this one, and neither's number can be trusted.
    impl::Report(watchOf(args)).publish(error);
    stateOf(args).publishFailureFrom(1);
  }
  stateOf(args).publishFailure(call);
}

// Whether the launch before this one found that the ranks' offers differ.
WEFT_FN bool wasDeclined(const weft_args& args) {
  return Local(args.state + kDeclinedAt).poll() == Local(args.state + kNextCallAt).poll();
}

// The last warp visits the sequencer. The one before it has the least to do, and keeps the ledger.
WEFT_FN bool inLastWarp() { return Warp::index() == Warp::count() - 1; }
WEFT_FN bool keepsLedger() {
  return (Cta::index() == 0) & (Cta::rank() == (Warp::count() - lesser(Warp::count(), 2u)) * Warp::size());
}

// The whole CTA ends a body's run with it. It returns whether the ranks declined the direct plan.
template <class Link>
WEFT_FN bool finish(const weft_args& args, Link& link, bool ok) {
  if (!WEFT_RARELY(!Cta::all(link.port.close() && ok))) return false;  // redundant: vote
  // The headers may all have come although sending this rank's failed.
  if (link.isDirect() && Frame::isDeclined() && !Watch::recordedHere(Local(watchOf(args).error).poll()))
    return true;
  const auto ticket = Frame::ticket().load<Sequencer::Ticket>();
  impl::announceFailure(watchOf(args), endpointsOf(args), Shared::base() + WEFT_PORTS_AT,
                        [&](const impl::Report& report) { link.describe(report, ticket); });
  if (Cta::rank() == 0) publishFailure(args, ticket.call);
  Cta::sync();
  if (inLastWarp() && isElected<Warp>()) Frame::status().store(u64{Sequencer::Ticket::kFailedNow});
  return false;
}

WEFT_FN u64 callNumber() { return Frame::ticket().load<u64>(); }

// This wait has no deadline, since its end would let the program use a wrong result. The host ends it.
WEFT_FN void holdStream(const weft_args& args) {
  WEFT_NO_UNROLL
  for (bool first = true; stateOf(args).holdsFailedCalls(); first = false) {
    if (first) stateOf(args).publishHold();
#if WEFT_CPU
    cpu::machine->pause(true);
#else
    asm volatile("nanosleep.u32 200000;");  // Many reads of host memory at once stall the whole GPU.
#endif
  }
}

// The last thing that a CTA does.
WEFT_FN void leave(const weft_args& args, bool numbered) {
  if (keepsLedger() && args.entry.tally != 0)
    Ledger(args.state).end(args.entry, Frame::start().load<Ledger::Start>(), callNumber());
  if (!inLastWarp() || !isElected<Warp>()) return;
  const auto [call, status] = Frame::ticket().load<Sequencer::Ticket>();
  Sequencer::leave(args, call, Frame::leaving().load<u64>(), numbered);
  if (WEFT_RARELY(status != Sequencer::Ticket::kAdmitted)) holdStream(args);
}

// Carries out a declined call within its launch, whose header has been sent. Inlined, it takes three times as
// long to compile.
template <class Body>
WEFT_OUTLINED void runFallback(const weft_args& args) {
  Body body(args);
  body.begin();
  Cta::sync();
  typename Body::Link link(args, static_cast<u32>(callNumber()), Body::reachOf(args));
  finish(args, link, body.run(link));
}

// A direct body with the bodies that its calls most often fall back on, in the order of weft_fallback. The
// launch has the CTAs of the wider of the two.
template <class Direct, class... Bodies>
struct WithFallbacks : Direct {
  using Args = weft_paired_args;
  using Direct::Direct;
  static constexpr bool kHoldsFallbacks = true;

  // It leaves too, so that its caller has no registers to save.
  WEFT_OUTLINED static void fallBackAndLeave(const weft_args& args) {
    const weft_args& second = reinterpret_cast<const Args&>(args).second.common;
    u32 body = WEFT_SECOND_LAUNCH;
    if (Cta::index() < second.channels)
      ((++body == args.fallback ? runFallback<Bodies>(second) : void()), ...);
    leave(args, true);
  }
};

// A Body is made before the stream's earlier kernel has ended, so it may read only its arguments and
// program then. begin() may also read the input. run(link) is called once the call has been admitted.
template <class Body>
WEFT_FN void execute(const weft_args& args) {
  using Link = typename Body::Link;
  using Ticket = Sequencer::Ticket;
  const bool lastWarp = inLastWarp();
  const bool fallback = Body::kFallsBack && isFallback(args), numbered = Body::takesNumber(args) && !fallback;
  if (WEFT_RARELY(fallback)) {
    Grid::awaitEarlier();
    if (!wasDeclined(args)) {
      if (Cta::rank() == 0) stateOf(args).takeTicket();
      return;
    }
  }
  Body body(args);
  Grid::awaitEarlier();
  const Reach reach = Body::reachOf(args);
  // An eager call waits for its data, and the others for the headers, so that goes first.
  const bool headerFirst = reach != Reach::kEager;
  typename Link::Early early;
  // All else that can is done while the sequencer's atomic is in flight.
  if (lastWarp) {
    Sequencer::Entry entry;
    if (isElected<Warp>()) {
      entry = Sequencer::enter(args, numbered);
      Frame::leaving().store(Sequencer::leavingShare(entry, numbered));
      Frame::verdict().store(Frame::kSamePlaces);
    }
    early.prepare(args, numbered);
    if (headerFirst) body.begin();
    if (isElected<Warp>()) Frame::ticket().store(Sequencer::admit(args, entry, numbered));
    if (WEFT_MAPPED && headerFirst) {
      Warp::sync();
      early.send(args, Frame::ticket().load<Ticket>());
    }
  }
  // On cpu it may be the only warp. An eager kernel spills registers if it skips this.
  if (WEFT_CPU || !headerFirst || !lastWarp) {
    if (keepsLedger()) Frame::start().store(Ledger(args.state).begin(args.entry, args.header));
    if (reach == Reach::kBuffers && Warp::index() == 0) {  // The headers' check replaces those that differ.
      WEFT_NO_UNROLL
      for (u32 rank = Warp::rank(); rank < args.ranks; rank += Warp::size())
        Frame::setPlaces(args, rank, args.input_offset, args.output_offset);
    }
    if (headerFirst && !lastWarp) body.begin();
  }
  if (!headerFirst) body.begin();
  Cta::sync();

  auto [call, status] = Frame::ticket().load<Ticket>();
  computeNow(call, status);
  if (lastWarp && !headerFirst) early.send(args, {call, status});
  if (!WEFT_RARELY(status == Ticket::kFailedBefore)) {
    Link link(args, static_cast<u32>(call), reach);
    bool ok = status == Ticket::kAdmitted;
    if (!WEFT_RARELY(!ok)) {
      if (numbered) link.open(call);
      ok = body.run(link);
    }
    if (WEFT_RARELY(finish(args, link, ok))) {
      if (args.fallback == WEFT_SECOND_LAUNCH && Cta::rank() == 0)
        Local(args.state + kDeclinedAt).post(callNumber() + 1);
      if (keepsLedger() && args.entry.tally != 0)
        Ledger(args.state).decline(Frame::start().load<Ledger::Start>());
      if constexpr (Body::kHoldsFallbacks) return Body::fallBackAndLeave(args);
    }
  }
  leave(args, numbered);
}

}  // namespace weft::kernels

// Defines the kernel of a body. All have the same bounds, so that a GPU has room for one number of CTAs.
#define WEFT_CALL(name, ...)                                                                      \
  namespace weft::kernels {                                                                       \
  using name##_type = __VA_ARGS__;                                                                \
  }                                                                                               \
  WEFT_KERNEL(name, weft::kernels::name##_type::Args,                                             \
              WEFT_STAGED ? WEFT_MAX_STAGED_THREADS : WEFT_MAX_THREADS, WEFT_MAPPED ? 2 : 1) {    \
    weft::kernels::execute<weft::kernels::name##_type>(reinterpret_cast<const weft_args&>(args)); \
  }
