// The rules that a kernel can break, and the account of a breach. docs/model.md explains each name.
#pragma once

#include <string>

#include "weft/base.cuh"

namespace weft::cpu {

using Rule = const char*;

namespace rule {
constexpr Rule kAlignment = "alignment";
constexpr Rule kOutOfRange = "out-of-range";
constexpr Rule kEndpointKind = "endpoint-kind";
constexpr Rule kMissingNeed = "missing-need";
constexpr Rule kCounter = "counter-placement";
constexpr Rule kPartialWarp = "partial-warp";
constexpr Rule kBarrier = "barrier-misuse";
constexpr Rule kInFlightLimit = "in-flight-limit";
constexpr Rule kMissingSubmit = "missing-submit";
constexpr Rule kMissingFlush = "missing-flush";
constexpr Rule kMissingRetire = "missing-retire";
constexpr Rule kSourceReused = "source-reused";
constexpr Rule kUsedBeforeCompletion = "used-before-completion";
constexpr Rule kFlagOvertakesData = "flag-overtakes-data";
constexpr Rule kMissingSync = "missing-sync";
constexpr Rule kMissingCredit = "missing-credit";
constexpr Rule kMissingSharedFence = "missing-shared-fence";
constexpr Rule kMissingRelease = "missing-release";
constexpr Rule kMissingAcquire = "missing-acquire";
constexpr Rule kRace = "race";
constexpr Rule kDeadlock = "deadlock";
constexpr Rule kTooLarge = "too-large";
}  // namespace rule

// A thread at a line. The rank is known only to the checking model.
struct Actor {
  Site site{nullptr, 0};
  u16 rank = 0, cta = 0, thread = 0;

  bool sharesCta(const Actor& other) const { return rank == other.rank && cta == other.cta; }
};

struct Violation {
  Rule rule = nullptr;
  std::string detail;
  Actor actor;
  // The earlier of two accesses that conflict. Otherwise its site has no file.
  Actor other;

  explicit operator bool() const { return rule != nullptr; }
};

inline const char* baseName(const char* path) {
  if (!path) return "";
  const char* const slash = __builtin_strrchr(path, '/');
  return slash ? slash + 1 : path;
}

}  // namespace weft::cpu
