#pragma once

#include "src/frame/types.h"
#include "src/multinode/admit.cuh"

namespace weft::multinode {

template <class T>
WEFT_FN void convertAll(const weft_convert_args& args) {
  using Bits = decltype(T::bits);
  for (u32 i = Cta::index() * Cta::size() + Cta::rank(); i < args.count; i += Cta::count() * Cta::size()) {
    const Local narrow(args.narrow + i * sizeof(T)), wide(args.wide + i * sizeof(float));
    if (args.widens) {
      wide.store(math::toFloat(T{narrow.load<Bits>()}));
    } else {
      narrow.store(math::fromFloat<T>(wide.load<float>()).bits);
    }
  }
}

// Turns narrow floats into float32 or back, so that partial results are never rounded to the dtype.
WEFT_FN void convert(const weft_convert_args& args) {
  if (!admitsLaunch(args.watch)) return;
  switch (args.element) {
    case WEFT_FLOAT16:
      return convertAll<Half>(args);
    case WEFT_BFLOAT16:
      return convertAll<BFloat>(args);
    case WEFT_FLOAT8_E4M3:
      return convertAll<E4M3>(args);
    default:
      return convertAll<E5M2>(args);
  }
}

}  // namespace weft::multinode
