// The frame of every call's kernel: it takes its turn among the rank's calls, runs a body, and reports a
// failure.
#pragma once

// Unless they are staged, the collectives make no bulk copies, and their fences can be the lighter for it.
#ifndef WEFT_STAGED
#define WEFT_NO_BULK_COPIES
#endif

#include "src/frame/channel.cuh"

namespace weft::kernels {

static_assert(kPortBytes == (!WEFT_STAGED ? 0 : kBlockScale > 1 ? WEFT_CPU_PORT_BYTES : WEFT_GPU_PORT_BYTES));

// What a body has unless it says otherwise.
struct DefaultBody {
  using Args = weft_args;
  // Its link to the peers, which sends the call's header and describes a failure.
  using Link = Channel;

  WEFT_FN static bool isDirect(const weft_args&) { return false; }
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

// A Body is made before the stream's earlier kernel has ended, so it may read only its arguments and
// program then. begin() may also read the input. run(link) is called once the call has been admitted.
template <class Body>
WEFT_FN void execute(const weft_args& args) {
  using Link = typename Body::Link;
  using Ticket = Sequencer::Ticket;
  // The last warp visits the sequencer, while the first ones fetch the program.
  const bool lastWarp = Warp::index() == Warp::count() - 1;
  const Shared frame = Shared::base(), leaving = frame + sizeof(Ticket);
  Body body(args);
  Grid::awaitEarlier();
  // A direct plan waits for the headers, and the others for their data, so that goes first.
  const bool headerFirst = Body::isDirect(args);
  typename Link::Early early;
  if (lastWarp) {
    Sequencer::Entry entry;
    if (isElected<Warp>()) {
      entry = Sequencer::enter(args, Link::kNumbered);
      leaving.store(Sequencer::leavingShare(entry, Link::kNumbered));
    }
    early.prepare(args);
    if (isElected<Warp>()) frame.store(Link::admit(args, entry));
    if (WEFT_MAPPED && headerFirst) {
      Warp::sync();
      early.send(args, frame.load<Ticket>());
    }
  }
  body.begin();
  Cta::sync();

  auto [call, status] = frame.load<Ticket>();
  computeNow(call, status);
  if (lastWarp && !headerFirst) early.send(args, {call, status});
  if (!WEFT_RARELY(status == Ticket::kFailedBefore)) {
    Link link(args, static_cast<u32>(call), Body::isDirect(args));
    bool ok = status == Ticket::kAdmitted;
    if (!WEFT_RARELY(!ok)) {
      link.open(call);
      ok = body.run(link);
    }
    if (WEFT_RARELY(!Cta::all(link.port.close() && ok))) {  // redundant: vote
      impl::announceFailure(watchOf(args), endpointsOf(args), Shared::base() + WEFT_PORTS_AT,
                            [&](const impl::Report& report) { link.describe(report, frame.load<Ticket>()); });
      if (Cta::rank() == 0) publishFailure(args, frame.load<Ticket>().call);
      Cta::sync();
    }
  }
  if (lastWarp && isElected<Warp>())
    Sequencer::leave(args, frame.load<Ticket>().call, leaving.load<u64>(), Link::kNumbered);
}

}  // namespace weft::kernels

// Defines the kernel of a body. All have the same bounds, since a communicator reserves one number of CTAs.
#define WEFT_CALL(name, ...)                                                                      \
  namespace weft::kernels {                                                                       \
  using name##_type = __VA_ARGS__;                                                                \
  }                                                                                               \
  WEFT_KERNEL(name, weft::kernels::name##_type::Args,                                             \
              WEFT_STAGED ? WEFT_MAX_STAGED_THREADS : WEFT_MAX_THREADS, WEFT_MAPPED ? 2 : 1) {    \
    weft::kernels::execute<weft::kernels::name##_type>(reinterpret_cast<const weft_args&>(args)); \
  }
