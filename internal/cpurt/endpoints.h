// The process's logical endpoints and the memory bound to them.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "weft/impl/machine.h"

namespace weft::cpu {

class EndpointTable {
 public:
  struct Binding {
    u8* memory;
    u64 bytes;
  };
  using Bindings = std::map<u64, Binding>;

  // The table as it stands. A grid keeps one for its whole run, so look-ups take no lock.
  static std::shared_ptr<const EndpointTable> snapshot();

  // The memory behind a range, or null unless one binding holds all of it.
  u8* find(u32 endpoint, u64 offset, u64 bytes) const;

  // By id. A free id holds null.
  std::vector<std::shared_ptr<const Bindings>> endpoints;
};

}  // namespace weft::cpu
