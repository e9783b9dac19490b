// Where a write goes: to one endpoint, through the switch, or to every rank in turn.
#pragma once

#include "weft/endpoints.cuh"

namespace weft::impl {

template <bool kValue>
struct Form {
  static constexpr bool kIs = kValue;
};

// Calls issue(place, multimem) once, or once for each rank where multicast is emulated.
template <bool kPossible, class Issue>
WEFT_FN void route(const Endpoints&, Remote to, Issue issue) {
  issue(to, Form<false>{});
}

template <bool kPossible, class Issue>
WEFT_FN void route(const Endpoints& endpoints, Multicast to, Issue issue) {
  if constexpr (kPossible) {
    if (endpoints.has(kHardwareMulticast)) return issue(endpoints.multimem(to), Form<true>{});
  }
  WEFT_NO_UNROLL
  for (u32 rank = endpoints.multicastFirst(); rank < endpoints.multicastEnd(); ++rank)
    issue(endpoints.at(rank, to.offset()), Form<false>{});
}

}  // namespace weft::impl
