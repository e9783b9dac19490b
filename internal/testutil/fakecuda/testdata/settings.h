// What a test may choose about the pretend machine, and the faults it may inject. The variables are read
// afresh each time, so a test can change them as it goes, and its child processes inherit them.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>

inline long setting(const std::string& name, long otherwise) {
  const char* text = getenv(name.c_str());
  return text && *text ? strtol(text, nullptr, 0) : otherwise;
}

inline bool settingIs(const char* name, const std::string& value) {
  return getenv(name) && getenv(name) == value;
}

// Whether a GPU is in the bit mask that a numbered variable holds.
inline bool inMask(const char* prefix, int number, int gpu) {
  return setting(prefix + std::to_string(number), 0) >> gpu & 1;
}

inline int gpuCount() { return setting("FAKE_CUDA_GPUS", 3); }
inline int architecture() { return 10 * setting("FAKE_CUDA_MAJOR", 9) + setting("FAKE_CUDA_MINOR", 0); }
inline int driverVersion() { return setting("FAKE_CUDA_VERSION", 13000); }
inline size_t gpuBytes() { return setting("FAKE_CUDA_GIB", 2) << 30; }
inline size_t bindAlignment() { return setting("FAKE_CUDA_BIND_MIB", 2) << 20; }
inline bool has(int gpu, int attribute) { return inMask("FAKE_CUDA_ATTRIBUTE_", attribute, gpu); }
inline unsigned cliqueOf(int gpu, int type) { return 70 + 2 * type + inMask("FAKE_CUDA_CLIQUE_", type, gpu); }
inline bool hasChannel(int gpu) { return setting("FAKE_CUDA_IMEX", 0) >> gpu & 1; }
inline int domainOf(int gpu) { return setting("FAKE_CUDA_DOMAIN", 0) >> gpu & 1; }

inline bool arePeers(int a, int b) {
  const int isolated = setting("FAKE_CUDA_ISOLATED", 2);
  return a == b || (a != isolated && b != isolated);
}

constexpr int kHost = -1, kHostAtomicsAttribute = 86;

inline bool hasAtomics(int gpu, int on) {
  if (on == kHost) return has(gpu, kHostAtomicsAttribute);
  return gpu == on || (arePeers(gpu, on) && !(setting("FAKE_CUDA_PCIE", 0) & (1 << gpu | 1 << on)));
}

struct Injection {
  std::mutex lock;
  long seen = 0;
  std::string lastFailed;
};

inline Injection injection;

// Returns the status that a call must fail with, or zero. FAKE_CUDA_FAIL is "call status gpuMask after
// times". A call that makes something asks first. One that frees something asks last, so its failure leaks
// nothing.
inline int injected(const char* call, int gpu) {
  const char* plan = getenv("FAKE_CUDA_FAIL");
  char name[64];
  long status, gpus, after, times;
  if (!plan || sscanf(plan, "%63s %ld %ld %ld %ld", name, &status, &gpus, &after, &times) != 5) return 0;
  if ((name != std::string("*") && name != std::string(call)) || (gpus != 0 && !(gpus >> gpu & 1))) return 0;
  const std::lock_guard guard(injection.lock);
  const long turn = injection.seen++ - after;
  if (turn < 0 || (times != 0 && turn >= times)) return 0;
  injection.lastFailed = call;
  return status;
}

#define MAY_FAIL(gpu) \
  if (const int status = injected(__func__, gpu)) return status
