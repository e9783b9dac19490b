// What the bodies of fused calls share.
#pragma once

#include "src/calls/fused_args.h"
#include "src/calls/interpreter.cuh"

namespace weft::kernels {

WEFT_FN const weft_fused_args& fusedOf(const weft_args& args) {
  return reinterpret_cast<const weft_fused_args&>(args);
}

// A body that is launched with a fused call's arguments.
template <class Body>
struct Fused : Body {
  using Args = weft_fused_args;
  using Body::Body;
};

}  // namespace weft::kernels
