// Physical memory, and the teams of GPUs that multicast objects and logical endpoints bind it for.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <memory>
#include <utility>

#include "state.h"
#include "switch.h"

inline size_t usedBytes[kMaxGpus];
// The part of usedBytes that was exported, and so may outlast its context.
inline size_t exportedBytes[kMaxGpus];

struct Physical;

struct Team {
  struct Binding {
    Physical* memory;
    size_t bytes;
  };

  unsigned size;
  int handleTypes = 0;                                    // which its memory must have too
  std::map<int, std::map<size_t, Binding>> members = {};  // by GPU, then by offset
  // A multicast team asks for it as its last GPU joins, and only a bind says that it got none.
  std::shared_ptr<char> place = nullptr;

  bool full() const { return members.size() == size; }

  bool refused() const { return size > 1 && full() && place == nullptr; }

  bool unbound() const {
    return std::all_of(members.begin(), members.end(), [](auto& member) { return member.second.empty(); });
  }

  void join(int gpu, int cliqueType) {
    REQUIRE(!full() && members.count(gpu) == 0);
    REQUIRE(members.empty() || cliqueOf(members.begin()->first, cliqueType) == cliqueOf(gpu, cliqueType));
    members[gpu];
    if (size > 1 && full()) place = placeInSwitch();
  }

  void bind(int gpu, size_t offset, Physical& memory, size_t bytes);
  void unbind(int gpu, size_t offset, size_t bytes);
  uint64_t* wordAt(int gpu, size_t offset);
};

// Memory on a GPU or, if it has a team, a multicast object.
struct Physical {
  int gpu = 0;
  size_t bytes;
  std::unique_ptr<Team> team;
  int descriptor = -1;
  char* contents = nullptr;
  int bindings = 0, handleTypes = 0;
  bool exported = false;

  Physical(const Team& members, size_t bytes) : bytes(bytes), team(std::make_unique<Team>(members)) {}

  Physical(int gpu, size_t bytes) : gpu(gpu), bytes(bytes), descriptor(memfd_create("pretend", MFD_CLOEXEC)) {
    REQUIRE(ftruncate(descriptor, bytes) == 0);
    contents = static_cast<char*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
    REQUIRE(contents != MAP_FAILED);
    usedBytes[gpu] += bytes;
  }

  void outliveContext() {
    if (team == nullptr && !std::exchange(exported, true)) exportedBytes[gpu] += bytes;
  }

  ~Physical() {
    REQUIRE(bindings == 0 && (team == nullptr || team->unbound()));
    if (team != nullptr) return;
    munmap(contents, bytes);
    close(descriptor);
    usedBytes[gpu] -= bytes;
    if (exported) exportedBytes[gpu] -= bytes;
  }
};

// The real driver would block, or refuse, until the team is full.
inline void Team::bind(int gpu, size_t offset, Physical& memory, size_t bytes) {
  REQUIRE(full() && members.count(gpu) == 1 && memory.team == nullptr && memory.gpu == gpu);
  REQUIRE((memory.handleTypes & handleTypes) == handleTypes);
  REQUIRE(bytes > 0 && bytes <= memory.bytes && bytes % bindAlignment() == 0 &&
          offset % bindAlignment() == 0);
  for (auto& [start, other] : members[gpu]) REQUIRE(start + other.bytes <= offset || offset + bytes <= start);
  members[gpu][offset] = {&memory, bytes};
  ++memory.bindings;
}

inline void Team::unbind(int gpu, size_t offset, size_t bytes) {
  REQUIRE(members.count(gpu) == 1 && members[gpu].count(offset) == 1 && members[gpu][offset].bytes == bytes);
  --members[gpu][offset].memory->bindings;
  members[gpu].erase(offset);
}

inline uint64_t* Team::wordAt(int gpu, size_t offset) {
  auto after = members.at(gpu).upper_bound(offset);
  REQUIRE(after != members[gpu].begin());
  const auto& [start, binding] = *--after;
  REQUIRE(offset - start < binding.bytes);
  return reinterpret_cast<uint64_t*>(binding.memory->contents + (offset - start));
}
