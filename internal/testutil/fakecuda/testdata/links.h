// The link check's kernel, carried out over the mappings and bindings that the host really made.
#pragma once

#include "endpoints.h"
#include "link_args.h"
#include "sums.h"

// One launch on one GPU.
struct Link {
  int gpu;
  bool fabric;
  weft_link_args args;

  bool multicast() const { return args.step >= WEFT_LINK_MULTICAST_PUT; }
  bool counted() const {
    return args.step == WEFT_LINK_PUT_COUNTED || args.step == WEFT_LINK_MULTICAST_PUT_COUNTED;
  }
  bool reads() const { return args.step == WEFT_LINK_GET || args.step == WEFT_LINK_PULL_SUM; }

  // The word at an offset on each GPU that the transfer reaches.
  std::map<int, uint64_t*> targets(size_t offset) const {
    REQUIRE(!multicast() || args.multicasts);
    if (fabric) {
      Endpoint& endpoint = endpointOf(multicast() ? args.multicast : args.base + args.peer);
      const bool member = endpoint.team->members.count(gpu) == 1;
      REQUIRE(endpoint.seenReady && endpoint.multicast == multicast() && (endpoint.counted || !args.counts));
      REQUIRE(multicast() ? member : !member || has(gpu, kOwnAccessAttribute));
      REQUIRE(cliqueOf(endpoint.team->members.begin()->first, kUnicastClique) ==
              cliqueOf(gpu, kUnicastClique));
      return wordsOf(*endpoint.team, offset);
    }
    REQUIRE(!args.counts);
    const Address at =
        (multicast() ? args.multicast : args.base + (uint64_t{args.peer} << args.shift)) + offset;
    const Range* range = rangeHolding(at, 8);
    REQUIRE(multicast() || !(counted() || args.step == WEFT_LINK_RED) || !range ||
            hasAtomics(gpu, range->gpu));
    if (!multicast()) return {{range ? range->gpu : 0, static_cast<uint64_t*>(reach(gpu, at, 8))}};
    REQUIRE(range != nullptr && range->grants >> gpu & 1 && range->physical->team != nullptr);
    return wordsOf(*range->physical->team, at - (--ranges.upper_bound(at))->first);
  }

  static std::map<int, uint64_t*> wordsOf(Team& team, size_t offset) {
    std::map<int, uint64_t*> words;
    for (auto& [member, bindings] : team.members) words[member] = team.wordAt(member, offset);
    return words;
  }

  // FAKE_CUDA_LOSE is "what from to".
  bool loses(const char* what, int to) const {
    return settingIs("FAKE_CUDA_LOSE", what + (" " + std::to_string(gpu)) + " " + std::to_string(to));
  }

  uint64_t* own(size_t offset) const { return static_cast<uint64_t*>(reach(gpu, args.home + offset, 16)); }

  // Returns false if the kernel is still running.
  bool run() const {
    const std::string transport = fabric ? "fabric" : "mapped";
    if (settingIs("FAKE_CUDA_KERNEL", transport + " stalls")) return false;
    if (settingIs("FAKE_CUDA_KERNEL", transport + " crashes"))
      fputs("pretend fault\n", stderr), raise(SIGKILL);
    while (settingIs("FAKE_CUDA_KERNEL", transport + " hangs")) pause();

    *own(WEFT_LINK_DONE) = args.value;
    if (args.step == WEFT_LINK_ROUND_TRIPS) {
      targets(WEFT_LINK_BYTES - sizeof(uint64_t));
      *own(WEFT_LINK_ELAPSED) = WEFT_LINK_TRIPS * setting("FAKE_CUDA_TRIP_" + transport, 2000);
      return true;
    }
    if (args.step == WEFT_LINK_PULL_HALVES || args.step == WEFT_LINK_PULL_BFLOATS) {
      const bool halves = args.step == WEFT_LINK_PULL_HALVES;
      const char* type = halves ? "float16" : "bfloat16";
      // The compiler drops the width of a pullRed.
      const Floats16 floats{halves, fabric || settingIs("FAKE_CUDA_SUMS", type),
                            settingIs("FAKE_CUDA_FLUSH", type)};
      floats.add(own(WEFT_LINK_FETCHED), targets(halves ? WEFT_LINK_HALVES : WEFT_LINK_BFLOATS));
      if (settingIs("FAKE_CUDA_SUMS", "zero")) memset(own(WEFT_LINK_FETCHED), 0, 16);
      return true;
    }
    if (args.step == WEFT_LINK_PULL_FLOATS) {
      addFloats32(own(WEFT_LINK_FETCHED), targets(WEFT_LINK_FLOATS), settingIs("FAKE_CUDA_FLUSH", "float32"));
      return true;
    }
    uint64_t unit[2] = {reads() ? 0 : args.value, reads() ? 0 : ~args.value};
    for (auto [to, words] : targets(reads() ? WEFT_LINK_OUTBOX : WEFT_LINK_INBOX)) {
      if (loses(reads() ? "reads" : multicast() ? "multicast" : "writes", to) || loses(transport.c_str(), to))
        continue;
      for (int i = 0; i < 2; ++i) reads() ? unit[i] += words[i] : words[i] = unit[i];
    }
    for (auto [to, counter] : targets(WEFT_LINK_COUNTER)) {
      if (counted() && !(args.counts && loses("counts", to))) *counter += sizeof unit;
    }
    memcpy(own(WEFT_LINK_FETCHED), unit, sizeof unit);
    return true;
  }
};
