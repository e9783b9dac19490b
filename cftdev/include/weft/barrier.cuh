// Barriers among ranks. One group of threads on each rank of a team takes part.
#pragma once

#include "weft/context.cuh"
#include "weft/queue.cuh"

namespace weft {

enum class Arrival {
  kUnicast,   // a put to each member
  kMultimem,  // one multicast put; the team is the multicast group
};

// A reserved barrier serves one team for good, and one group of threads per rank at a time. Its count
// of rounds is in device memory, so kernels and graph replays carry on where the last left off.
//
// What the group did before arrive(), by pointer or through the queue, is ordered before whatever any
// member does after wait(). Each arrive() needs its wait() before the next.
template <class Coop, Arrival kArrival = Arrival::kUnicast>
class Barrier {
 public:
  WEFT_FN Barrier(const Context& context, Queue<Coop>& queue, const Team& team, u32 index, Site site = {})
      : context_(context),
        queue_(queue),
        team_(team),
        start_(context.counters * Context::kCounterBytes + u64{index} * (context.size() + 1) * kUnitBytes) {
    const u64 identity = u64{team.size} << 32 | team.stride;
    usable_ = index < context.barriers &&
              (kArrival == Arrival::kUnicast || (team.size == context.multicastRanks && team.stride == 1));
    if (usable_) {
      const State state = local(context.size()).template load<State>(site);
      usable_ = state.team == 0 || state.team == identity;
      state_ = {state.round, identity};
    }
    if (!usable_) context.watch.fail(Fault::kMisuse, index);
  }

  [[nodiscard]] WEFT_FN bool arrive(Site site = {}) {
    if (!usable_ || !queue_.flush(site)) return false;
    Coop::sync(site);
    ++state_.round;
    if (Coop::rank() == 0) {
      local(context_.size()).store(state_, site);
      fenceAll<Order::kRelease>(site);
    }
    const u64 at = start_ + context_.rank() * kUnitBytes, slot = context_.reserved.offset + at;
    const auto announce = [&] {
      if constexpr (kArrival == Arrival::kMultimem) {
        queue_.signal(context_.everyone(context_.reserved, at, site), state_.round, site);
      } else {
        WEFT_NO_UNROLL
        for (u32 member = 0; member < team_.size; ++member) {
          if (member != team_.rank)
            queue_.signal(context_.endpoints.at(context_.rankOf(team_, member), slot), state_.round, site);
        }
      }
    };
    return static_cast<bool>(queue_.retrying(announce, site));
  }

  [[nodiscard]] WEFT_FN bool wait(Site site = {}) {
    bool met = usable_;
    WEFT_NO_UNROLL
    for (u32 member = Coop::rank(); met && member < team_.size; member += Coop::size()) {
      const u32 peer = context_.rankOf(team_, member);
      const auto arrived = [&] { return static_cast<i64>(local(peer).poll(site) - state_.round) >= 0; };
      met = member == team_.rank || context_.watch.await(arrived, [&] { return peer; });
    }
    if (met && Coop::rank() < team_.size) fenceAll<Order::kAcquire>(site);
    return Coop::all(met, site);
  }

  [[nodiscard]] WEFT_FN bool sync(Site site = {}) { return arrive(site) && wait(site); }

 private:
  struct alignas(kUnitBytes) State {
    u64 round, team;
  };

  // A unit for each rank to mark, and then the state.
  WEFT_FN Local local(u32 unit) const {
    return Local(context_.reserved.address + start_ + unit * kUnitBytes);
  }

  template <Order kOrder>
  WEFT_FN static void fenceAll(Site site) {
    fence<Proxy::kFabric, Proxy::kGeneric, kOrder>(site);
    if constexpr (!WEFT_MAPPED) {  // There one fence does for all.
      fence<Proxy::kGeneric, Proxy::kFabric, kOrder>(site);
      fence<Proxy::kFabric, Proxy::kFabric, kOrder>(site);
    }
  }

  const Context& context_;
  Queue<Coop>& queue_;
  Team team_;
  u64 start_;
  State state_{};
  bool usable_;
};

}  // namespace weft
