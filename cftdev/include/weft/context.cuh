// What the host hands a kernel: its rank's place in the communicator, its windows, and the barriers,
// counters and channels reserved for it. Go's cftdev.Context and cftdev.Window have the same bytes.
#pragma once

#include "weft/endpoints.cuh"
#include "weft/wait.cuh"

namespace weft {

// Ranks at even intervals, this one among them. `rank` is its index in the team.
struct Team {
  u32 size, rank, stride;
};

// A range of symmetric memory: the same offset in every rank's endpoint.
struct Window {
  u64 address;  // this rank's copy
  u64 offset;
  u64 bytes;
};

// Counts the bytes that counted transfers deliver to a rank.
struct Counter {
  u64 offset;  // for putCounted and redCounted
  Local local;

  // What the rank has waited for so far, out of the way of the transfers.
  WEFT_FN Local total() const { return local + 128; }
};

// The scratch space of the collectives that CTAs call.
struct Channels {
  u32 count;
  u32 start, bytes;  // where the first lies in the reservation, and the size of each
  u32 slotPackets;   // what one rank can send another in a round
};

struct Context {
  static constexpr u32 kCounterBytes = 256;

  Endpoints endpoints;
  Watch watch;
  // The counters, the barriers, and then the channels.
  Window reserved;
  u32 counters, barriers;
  // The sizes of the groups of consecutive ranks that share a multicast endpoint, and that reach each
  // other by load and store.
  u32 multicastRanks, reachableRanks;
  Channels channels;
  u64 forHost;

  WEFT_FN u32 rank() const { return endpoints.rank; }
  WEFT_FN u32 size() const { return endpoints.ranks; }

  WEFT_FN Team flat() const { return within(size()); }
  WEFT_FN Team multicastGroup() const { return within(multicastRanks); }
  WEFT_FN Team reachableGroup() const { return within(reachableRanks); }
  // One rank from each such group: the one in this rank's position.
  WEFT_FN Team acrossMulticastGroups() const { return across(multicastRanks); }
  WEFT_FN Team acrossReachableGroups() const { return across(reachableRanks); }

  WEFT_FN u32 rankOf(const Team& team, u32 member) const {
    return rank() + (member - team.rank) * team.stride;
  }

  // The translations of an offset in a window. The hardware checks no range, but cpu does.
  WEFT_FN Remote at(const Window& window, u64 offset, u32 peer, Site site = {}) const {
    require(peer < size(), "the peer is not a rank of the communicator", site);
    if (peer == rank()) need(kOwnAccess, "a rank addresses its own endpoint without Needs.OwnAccess", site);
    return endpoints.at(peer, window.offset + inside(window, offset, site));
  }

  WEFT_FN Multicast everyone(const Window& window, u64 offset, Site site = {}) const {
    need(kMulticastAsked, "a multicast or a pullRed is used without Needs.Multicast", site);
    return Multicast(window.offset + inside(window, offset, site));
  }

  WEFT_FN Local local(const Window& window, u64 offset, Site site = {}) const {
    return Local(window.address + inside(window, offset, site));
  }

  // An index that was not reserved fails the communicator, and gives counter 0.
  WEFT_FN Counter counter(u32 index) const {
    if (index >= counters) index = watch.fail(Fault::kMisuse, index);
    return {reserved.offset + index * kCounterBytes, Local(reserved.address + index * kCounterBytes)};
  }

 private:
  WEFT_FN Team within(u32 group) const { return {group, rank() % group, 1}; }
  WEFT_FN Team across(u32 group) const { return {size() / group, rank() / group, group}; }

  WEFT_FN static u64 inside(const Window& window, u64 offset, Site site) {
    require(offset <= window.bytes, "the offset is outside the window", site);
    return offset;
  }

  WEFT_FN void need([[maybe_unused]] Capability asked, [[maybe_unused]] const char* text,
                    [[maybe_unused]] Site site) const {
#if WEFT_CPU
    if (cpu::machine->checking && !endpoints.has(asked)) cpu::machine->rejectUnasked(text, site);
#endif
  }

  WEFT_FN static void require([[maybe_unused]] bool holds, [[maybe_unused]] const char* rule,
                              [[maybe_unused]] Site site) {
#if WEFT_CPU
    if (!holds) cpu::machine->reject(rule, site);
#endif
  }
};

}  // namespace weft
