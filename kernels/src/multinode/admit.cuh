// What the kernels between domains share. They wait for nothing, so they need no call frame.
#pragma once

#include "src/multinode/multinode_args.h"
#include "weft/cft.cuh"

namespace weft::multinode {

WEFT_FN Watch watchOf(const weft_watch& watch) {
  return {watch.host_control, watch.error, watch.peer_abort, watch.host_error, watch.failures};
}

// The whole CTA begins with it, and does nothing after false.
WEFT_FN bool admitsLaunch(const weft_watch& watch) {
  return Cta::all(Cta::rank() != 0 || watchOf(watch).admitsLaunch());
}

}  // namespace weft::multinode

#define WEFT_STAGE(name, function) \
  WEFT_KERNEL(name, weft_##function##_args, WEFT_STAGE_THREADS, 1) { weft::multinode::function(args); }
