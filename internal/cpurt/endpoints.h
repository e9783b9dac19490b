// The process's logical endpoints and the memory bound to them.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "weft/impl/machine.h"

namespace weft::cpu {

class EndpointTable {
 public:
  struct Place {
    u8* memory = nullptr;
    // The same bytes where their own rank's pointers reach them.
    const u8* home = nullptr;
  };

  struct Binding {
    Place start;
    u64 bytes;
  };

  struct Endpoint {
    std::map<u64, Binding> bindings;
    // A multicast endpoint reaches the bindings of these ids. Its own are the ranges that it leaves out.
    u32 firstMember = 0, members = 0;
  };

  // The table as it stands. A grid keeps one for its whole run, so look-ups take no lock.
  static std::shared_ptr<const EndpointTable> snapshot();

  // The memory behind a range, or null unless one binding holds all of it.
  Place find(u32 endpoint, u64 offset, u64 bytes) const;

  // 0 unless the endpoint is a multicast one.
  u32 members(u32 endpoint) const {
    return endpoint < endpoints.size() && endpoints[endpoint] ? endpoints[endpoint]->members : 0;
  }

  // Whether a multicast endpoint leaves out an offset.
  bool excludes(u32 endpoint, u64 offset) const;

  // By id. A free id holds null.
  std::vector<std::shared_ptr<const Endpoint>> endpoints;
};

}  // namespace weft::cpu
