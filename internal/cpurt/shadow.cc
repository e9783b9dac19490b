#include "shadow.h"

namespace weft::cpu {
namespace {

bool within(const Clock& clock, const Record& record) {
  if (!record.receipt) return clock.has(record.stamp);
  return clock.has(record.receipt->done) || clock.has(record.receipt->counted);
}

// The model spends more time here than anywhere else.
__attribute__((always_inline)) inline bool precedes(const Record& record, const View& view) {
  if (!record.receipt) return view.follows(record.stamp);
  return view.follows(record.receipt->done) || view.follows(record.receipt->counted);
}

bool isPending(const Record& record) { return record.receipt && record.receipt->done.epoch == 0; }

bool isPut(const Record& record) { return record.via == Via::kFabric && record.writes && !record.atomic; }

Rule judgeShared(const Record& earlier, const Record& later, const View& view) {
  if (isPending(earlier)) return earlier.writes ? rule::kUsedBeforeCompletion : rule::kSourceReused;
  if (!precedes(earlier, view)) return rule::kMissingSync;
  const bool crosses = earlier.via == Via::kPointer && later.via == Via::kAsync;
  return crosses && !view.hasFenced(earlier.stamp) ? rule::kMissingSharedFence : nullptr;
}

// Completion orders two transfers, unless the second reads what another rank's wrote.
Path pathBetween(const Record& earlier, const Record& later) {
  if (earlier.via != later.via) return later.via == Via::kFabric ? kGenericToFabric : kFabricToGeneric;
  const bool readsPeers = earlier.writes && !isPut(later) && earlier.actor.rank != later.actor.rank;
  return later.via == Via::kFabric && readsPeers ? kFabricToFabric : kPlain;
}

Rule judgeGlobal(const Record& earlier, const Record& later, const View& view) {
  const bool sameCta = earlier.actor.sharesCta(later.actor);
  // A unit lands whole, so several senders may raise one flag.
  if (isPut(earlier) && isPut(later) && earlier.lone && later.lone && !sameCta) return nullptr;
  const Path path = pathBetween(earlier, later);
  if (path == kPlain ? precedes(earlier, view) : within(view.acquired[path], earlier)) return nullptr;
  if (precedes(earlier, view) || within(view.seen[kCausal], earlier)) {
    const bool released = within(view.seen[path], earlier) || within(view.released[path], earlier);
    return released ? rule::kMissingAcquire : rule::kMissingRelease;
  }
  if (sameCta) return isPending(earlier) ? rule::kMissingFlush : rule::kMissingSync;
  if (earlier.via == Via::kFabric && !later.writes) return rule::kFlagOvertakesData;
  return !earlier.writes && later.via == Via::kFabric ? rule::kMissingCredit : rule::kRace;
}

std::string nameOf(const Record& record) {
  switch (record.via) {
    case Via::kPointer:
      return record.atomic ? "atomic write" : record.writes ? "store" : "load";
    case Via::kFabric:
      return record.atomic ? "red" : record.writes ? "put" : "get";
    default:
      return record.writes ? "transfer into shared memory" : "transfer from shared memory";
  }
}

Violation explain(Rule broken, const Record& earlier, const Record& later) {
  std::string detail = "this " + nameOf(later) + " is not ordered after a conflicting " + nameOf(earlier);
  if (isPending(earlier)) detail += " that is still in flight";
  if (broken == rule::kMissingRelease || broken == rule::kMissingAcquire) {
    constexpr const char* kProxies[] = {"kGeneric, kGeneric", "kGeneric, kFabric", "kFabric, kGeneric",
                                        "kFabric, kFabric"};
    detail += std::string(", for want of fence<") + kProxies[pathBetween(earlier, later)] +
              (broken == rule::kMissingRelease ? ", kRelease>" : ", kAcquire>");
  }
  return {broken, detail, later.actor, earlier.actor};
}

Violation firstConflict(const std::vector<Record>& records, const Record& later, const View& view,
                        bool inShared) {
  for (const Record& earlier : records) {
    if (!(earlier.mask & later.mask) || (earlier.atomic && later.atomic && earlier.via == later.via))
      continue;
    if (const Rule broken = (inShared ? judgeShared : judgeGlobal)(earlier, later, view))
      return explain(broken, earlier, later);
  }
  return {};
}

template <class Matches>
void eraseIf(std::vector<Record>& records, Matches matches) {
  records.erase(std::remove_if(records.begin(), records.end(), matches), records.end());
}

// Adds a record, in place of one that it stands for: whatever follows it follows that one too.
void add(std::vector<Record>& records, Record&& later, const View& view) {
  for (Record& earlier : records) {
    if (earlier.via != later.via || earlier.atomic != later.atomic) continue;
    if (!later.receipt && earlier.stamp == later.stamp) later.mask |= earlier.mask;
    if ((earlier.mask & ~later.mask) == 0 && precedes(earlier, view)) return void(earlier = std::move(later));
  }
  records.push_back(std::move(later));
}

}  // namespace

Violation Cell::enter(Record later, const View& view, bool inShared) {
  if (Violation found = firstConflict(writes, later, view, inShared)) return found;
  if (later.writes) {
    if (Violation found = firstConflict(reads, later, view, inShared)) return found;
  }
  if (isPut(later)) {
    for (const Record& earlier : writes) {
      if (!isPut(earlier)) continue;
      later.repeats = earlier.receipt->fails;
      later.blind = !later.repeats && !earlier.repeats && earlier.receipt->grid == later.receipt->grid;
    }
  }
  if (later.writes && !later.atomic) {
    const auto overwritten = [&](Record& earlier) { return (earlier.mask &= ~later.mask) == 0; };
    eraseIf(writes, overwritten);
    eraseIf(reads, overwritten);
  }
  add(later.writes ? writes : reads, std::move(later), view);
  return {};
}

Violation Cell::poll(const Actor& actor, const View& view, bool isPacket) {
  for (const Record& write : writes) {
    if (!isPacket || !isPut(write)) continue;
    if (write.blind)
      return {rule::kMissingCredit, "this put overwrites a packet before it is polled", write.actor, actor};
    // The packet of a retry may have been read already, and this poll be for the next one.
    if (write.landed && !write.repeats && !write.receipt->fails)
      add(reads, {actor, view.now, nullptr, write.mask}, view);
  }
  eraseIf(writes, [](const Record& write) { return write.landed && !write.receipt->fails; });
  return {};
}

void Cell::land(const Receipt& receipt) {
  for (Record& write : writes) write.landed |= write.receipt.get() == &receipt;
}

}  // namespace weft::cpu
