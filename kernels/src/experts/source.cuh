// Where a receiver finds a row: in its own memory, or in a peer's buffer.
#pragma once

#include "src/frame/execute.cuh"

namespace weft::kernels {

// Rows lie on whole units, so the lowest bit is free to mark a peer's, where that must be staged.
class Source {
 public:
  WEFT_FN explicit Source(u64 bits = 0) : bits_(bits) {}
  WEFT_FN explicit Source(Local place) : bits_(place.address()) {}
  WEFT_FN explicit Source(Remote place) : bits_(place.handle() | WEFT_STAGED) {}

  WEFT_FN Source operator+(u64 bytes) const { return Source(bits_ + bytes); }
  WEFT_FN u64 bits() const { return bits_; }
  WEFT_FN bool exists() const { return bits_ != 0; }
  WEFT_FN bool isRemote() const { return WEFT_STAGED && bits_ & 1; }

  // These are a Port's calls of the same names.
  template <u32 kDepth>
  WEFT_FN void fetch(Port& port, u32 bay, u32 units) const {
    if (isRemote()) port.fetch<kDepth>(bay, remote(), units);
  }

  template <u32 kDepth>
  WEFT_FN void take(Port& port, Block<kDepth>& block, u32 bay, u32 units) const {
    isRemote() ? port.take(block, bay, remote(), units) : block.load(Local(bits_), units);
  }

  // The same, for a row that nothing else will read.
  WEFT_FN void takeOnce(Port& port, Block<1>& block, u32 bay, u32 units) const {
    isRemote() ? port.take(block, bay, remote(), units) : block.loadOnce(Local(bits_), units);
  }

 private:
  WEFT_FN Remote remote() const { return Remote(bits_ - 1); }

  u64 bits_;
};

}  // namespace weft::kernels
