// Runs all ranks' grids on the calling thread, and counts what they put on the links.
//
// Time is simulated: only link crossings and system fences take any. A poll sees just what has landed by
// its time, so the time at which the last thread ends is the longest chain, whatever order threads run in.
#include <algorithm>
#include <map>
#include <new>
#include <set>
#include <tuple>
#include <utility>

#include "instructions.h"

namespace weft::cpu {
namespace {

// Crossings are above fences, so that of two chains with as many crossings the one with more fences is
// longer.
using Time = u64;
constexpr Time kFence = 1, kCrossing = 1ull << 32;

enum Direction { kSent, kReceived };

class Grid;

struct Transfer {
  Grid* issuer;
  Operation operation;
  Site site;
  // A posted write's bytes, since its thread goes on.
  std::vector<u8> source;
};

// What happens at one time, in this order.
struct Events {
  std::vector<Transfer> landings, completions;
  std::vector<std::pair<Grid*, u32>> wakings;
};

struct Links : weft_cpu_links {
  const weft_cpu_range* control;
  weft_cpu_rank_counts* counts;
  std::vector<std::unique_ptr<Grid>> grids;
  std::map<Time, Events> agenda;
  Time now = 0, end = 0;

  bool isControl(u64 offset) const {
    return std::any_of(control, control + controlRanges,
                       [&](const weft_cpu_range& range) { return offset - range.offset < range.bytes; });
  }
};

// Each of its threads stands for a warp.
class Grid final : public Unchecked {
 public:
  Grid(Links& links, const Launch& launch, u32 rank)
      : Unchecked(launch), links_(links), warps_(launch.ctas * launch.threads), acknowledged_(launch.ctas) {
    rank_ = rank;
    splitsPackets = links.splitsPackets;
    prepare(false);
  }

  // Runs until every thread has ended, sleeps, or waits for what has yet to land.
  const Violation& advance() {
    if (current) *current = this;
    for (bool moved = std::exchange(changed_, false); moved && !fault_;) {
      runnable_.insert(runnable_.end(), polling_.begin(), polling_.end());
      polling_.clear();
      for (moved = false; !runnable_.empty() && !fault_; moved |= !polledInVain_) {
        const u32 next = runnable_.front();
        runnable_.pop_front();
        polledInVain_ = false;
        resume(next);
      }
    }
    return fault_;
  }

  bool hasEnded() const { return living_ == 0; }

  void wake(u32 fiber) {
    runnable_.push_back(fiber);
    changed_ = true;
  }

  void land(const Transfer& transfer) {
    const Operation& operation = transfer.operation;
    const u32 first = operation.endpoint - endpoints_->members(operation.endpoint);
    for (u32 endpoint = first; endpoint <= operation.endpoint - operation.multimem; ++endpoint) {
      u8* const memory = endpoints_->find(endpoint, operation.offset, operation.bytes).memory;
      if (fetches(operation)) {
        fetch(operation, operation.shared, memory, operation.bytes, endpoint == first);
        continue;
      }
      deliver(operation, memory, links_.posted ? transfer.source.data() : operation.shared, operation.bytes);
      if (operation.counter != Operation::kNoCounter)
        *reinterpret_cast<u64*>(endpoints_->find(endpoint, operation.counter, 8).memory) += operation.bytes;
      links_.grids[endpoint - links_.firstEndpoint]->changed_ = true;
    }
  }

  void complete(const Operation& operation) {
    Barrier& barrier = *reinterpret_cast<Barrier*>(operation.barrier);
    barrier.tx -= txOf(operation);
    barrier.advanceIfDone();
    changed_ = true;
  }

  bool sync(Scope scope, bool vote, Site site) override {
    if (scope == Scope::kWarp) return vote;
    warp().fenced.clear();
    acknowledged_[cta] = std::max(acknowledged_[cta], warp().acknowledged);
    return Scheduler::sync(scope, vote, site);
  }

  u32 shuffle(u32 value, u32, Site) override { return value; }

  void pause(bool fruitless) override {
    polledInVain_ = fruitless;
    polling_.push_back(fiberIndex());
    suspend();
  }

  u64 nanoseconds() override { return 0; }

  void issue(const Operation& operation, Site site) override {
    const auto [first, last] = validate(operation, site);
    if (first < links_.firstEndpoint || last - links_.firstEndpoint >= links_.ranks)
      fault(rule::kOutOfRange, site, "endpoint %u is not one of the ranks'", operation.endpoint);
    const bool crosses = operation.multimem || first - links_.firstEndpoint != rank_;
    const bool isControl = links_.isControl(operation.offset);
    const auto load = [&](u32 rank, Direction direction) {
      weft_cpu_rank_counts& counts = links_.counts[rank];
      (isControl ? counts.control : counts.data)[direction] += crosses * operation.bytes;
      counts.messages[direction] += crosses && isControl;
    };
    load(rank_, fetches(operation) ? kReceived : kSent);
    for (u32 endpoint = first; endpoint <= last; ++endpoint) {
      bound(endpoint, operation.offset, operation.bytes, site);
      counterOf(operation, endpoint, site);
      load(endpoint - links_.firstEndpoint, fetches(operation) ? kSent : kReceived);
    }
    warp().unsubmitted.push_back({this, operation, site, {}});
    warp().fenced.clear();
  }

  void submit(Site) override {
    const Time answered = links_.now + 2 * kCrossing;
    bool blocks = false;
    for (Transfer& transfer : std::exchange(warp().unsubmitted, {})) {
      const Operation& operation = transfer.operation;
      if (links_.posted && !fetches(operation)) {
        transfer.source.assign(operation.shared, operation.shared + operation.bytes);
        warp().acknowledged = answered;
        complete(operation);
      } else {
        links_.agenda[answered].completions.push_back(transfer);
        blocks |= !links_.posted && operation.kind != Operation::Kind::kGet;
      }
      links_.agenda[links_.now + kCrossing].landings.push_back(std::move(transfer));
    }
    if (!blocks) return;
    ++links_.counts[rank_].submits;
    sleepUntil(answered);
  }

  void fence(Proxy earlier, Proxy later, Order order, Site site) override {
    // A call that succeeds has these only among its rank's own threads.
    if (earlier == Proxy::kGeneric && later == Proxy::kGeneric) return;
    // The lanes of a real warp would run a loop's fences together, where this thread runs them in turn.
    if (!warp().fenced.emplace(site.file, site.line).second) return;
    links_.counts[rank_].fences += fences_.emplace(cta, links_.now, site.file, site.line).second;
    const Time stores = order == Order::kRelease ? std::max(warp().acknowledged, acknowledged_[cta]) : 0;
    sleepUntil(std::max(links_.now, stores) + kFence);
  }

 private:
  struct Warp {
    std::vector<Transfer> unsubmitted;
    // When its last posted write is known to have landed.
    Time acknowledged = 0;
    // Where it has fenced since its last transfer or CTA sync.
    std::set<std::pair<const char*, int>> fenced;
  };

  Warp& warp() { return warps_[fiberIndex()]; }

  void sleepUntil(Time time) {
    links_.agenda[time].wakings.emplace_back(this, fiberIndex());
    suspend();
  }

  void threadEnded() override {
    links_.end = links_.now;
    if (!warp().unsubmitted.empty()) {
      fault(rule::kMissingSubmit, warp().unsubmitted[0].site,
            "the thread ended without submitting this transfer");
    }
  }

  Links& links_;
  std::vector<Warp> warps_;
  // By CTA, the latest Warp::acknowledged that a sync has shared.
  std::vector<Time> acknowledged_;
  // A CTA's threads that reach a fence at the same time count as one.
  std::set<std::tuple<u32, Time, const char*, int>> fences_;
  std::vector<u32> polling_;
  // Whether a wait may have ended since the grid last ran.
  bool changed_ = true;
  bool polledInVain_ = false;
};

// Returns the fault that stopped the grids, or nothing.
std::string run(Links& links) {
  for (links.agenda[0]; !links.agenda.empty();) {
    const auto next = links.agenda.extract(links.agenda.begin());
    links.now = next.key();
    for (const Transfer& transfer : next.mapped().landings) transfer.issuer->land(transfer);
    for (const Transfer& transfer : next.mapped().completions) transfer.issuer->complete(transfer.operation);
    for (const auto& [grid, fiber] : next.mapped().wakings) grid->wake(fiber);
    for (const auto& grid : links.grids) {
      if (const Violation& fault = grid->advance())
        return "rank " + std::to_string(fault.actor.rank) + ": " + describe(fault);
    }
  }
  for (u32 rank = 0; rank < links.ranks; ++rank) {
    if (!links.grids[rank]->hasEnded())
      return "deadlock: rank " + std::to_string(rank) + " still waits, and nothing is in flight";
  }
  return {};
}

}  // namespace
}  // namespace weft::cpu

size_t weft_cpu_count(struct weft_cpu_links options, const struct weft_cpu_range* control,
                      const struct weft_cpu_grid* grids, const uint8_t* args,
                      struct weft_cpu_rank_counts* counts, struct weft_cpu_chain* chain, uint8_t* fault,
                      size_t faultBytes) {
  using namespace weft::cpu;
  std::string text;
  try {
    std::deque<Launch> launches;
    Links links{options, control, counts};
    for (uint32_t rank = 0; rank < options.ranks; ++rank) {
      launches.emplace_back(grids[rank].launch, args + grids[rank].argsAt, grids[rank].argBytes);
      links.grids.push_back(std::make_unique<Grid>(links, launches.back(), rank));
    }
    text = run(links);
    *chain = {static_cast<uint32_t>(links.end / kCrossing), static_cast<uint32_t>(links.end % kCrossing)};
  } catch (const std::bad_alloc&) {
    text = "out of memory";
  }
  return text.copy(reinterpret_cast<char*>(fault), faultBytes);
}
