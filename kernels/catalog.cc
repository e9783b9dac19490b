// The list of kernels, and their host build.

// The host must round as a GPU does, and cgo refuses the flag that says so.
#pragma GCC optimize("fp-contract=off")

#include "catalog.h"

#include <iterator>

#include "src/executor.cuh"

// The general kernels serve every call. The others are faster at the common sums, and at copies.
#define WEFT_EACH_KERNEL(X)                            \
  X(weft_packets_general, Packets<General>)            \
  X(weft_packets_sum_float32, Packets<SumOf<Float32>>) \
  X(weft_packets_sum_float16, Packets<SumOf<Float16>>) \
  X(weft_packets_sum_bfloat16, Packets<SumOf<BFloat16>>) \
  X(weft_tiles_general, Tiles<General>)                \
  X(weft_tiles_sum_float32, Tiles<SumOf<Float32>>)     \
  X(weft_tiles_sum_float16, Tiles<SumOf<Float16>>)     \
  X(weft_tiles_sum_bfloat16, Tiles<SumOf<BFloat16>>)

WEFT_EACH_KERNEL(WEFT_COLLECTIVE)

int weft_catalog(const weft_kernel** kernels) {
#define WEFT_DESCRIBE(name, protocol) {#name, #protocol, reinterpret_cast<void*>(name)},
  static const weft_kernel catalog[] = {WEFT_EACH_KERNEL(WEFT_DESCRIBE)};
  *kernels = catalog;
  return std::size(catalog);
}
