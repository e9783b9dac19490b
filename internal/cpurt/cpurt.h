// The runtime as Go calls it.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct weft_cpu_launch {
  void* entry;
  uint32_t ctas, threads, sharedBytes;
};

// Returns the length of the fault's text, or 0 if there was none.
size_t weft_cpu_run(struct weft_cpu_launch launch, const uint8_t* args, size_t argBytes, uint8_t* fault,
                    size_t faultBytes);

bool weft_cpu_reserve(uint32_t members, uint32_t groups, uint32_t* first);
void weft_cpu_release(uint32_t first, uint32_t count);
void weft_cpu_bind(uint32_t endpoint, uint64_t offset, uint8_t* memory, uint64_t bytes, uint64_t home);
void weft_cpu_unbind(uint32_t endpoint, uint64_t offset);

struct weft_cpu_grid {
  struct weft_cpu_launch launch;
  // Where its arguments lie among all the grids'.
  size_t argsAt, argBytes;
};

struct weft_cpu_range {
  uint64_t offset, bytes;
};

struct weft_cpu_links {
  uint32_t ranks, firstEndpoint;
  bool posted, splitsPackets;
  size_t controlRanges;
};

// Each array holds what is sent, and then what is received.
struct weft_cpu_rank_counts {
  uint64_t data[2], control[2], messages[2], submits, fences;
};

struct weft_cpu_chain {
  uint32_t crossings, fences;
};

// Runs a grid for each rank. Returns as weft_cpu_run does.
size_t weft_cpu_count(struct weft_cpu_links, const struct weft_cpu_range* control,
                      const struct weft_cpu_grid*, const uint8_t* args, struct weft_cpu_rank_counts*,
                      struct weft_cpu_chain*, uint8_t* fault, size_t faultBytes);

struct weft_cpu_model;

struct weft_cpu_model_options {
  uint64_t seed;
  double faultRate;
  uint32_t ranks, firstEndpoint;
  bool traces, tears, splitsPackets;
};

struct weft_cpu_transfer {
  uint32_t rank, cta, endpoint, bytes;
  uint64_t offset;
  bool writes, reduces, multicast, counted;
};

// The strings that a model returns last as long as it does.
struct weft_cpu_step {
  const char *action, *file;
  int line;
};

struct weft_cpu_actor {
  const char* file;
  int line, rank, cta, thread;
};

struct weft_cpu_violation {
  const char *rule, *detail;
  struct weft_cpu_actor at, other;
};

struct weft_cpu_model* weft_cpu_model_new(struct weft_cpu_model_options, struct weft_cpu_step skipped);
void weft_cpu_model_free(struct weft_cpu_model*);
// Returns false if the grid could not be started.
bool weft_cpu_model_run(struct weft_cpu_model*, uint32_t rank, struct weft_cpu_launch, const uint8_t* args,
                        size_t argBytes);
// These three return zeros if there is none.
struct weft_cpu_violation weft_cpu_model_violation(struct weft_cpu_model*);
struct weft_cpu_step weft_cpu_model_step(struct weft_cpu_model*, size_t index);
struct weft_cpu_transfer weft_cpu_model_transfer(struct weft_cpu_model*, size_t index);
uint64_t weft_cpu_model_failed_transfers(struct weft_cpu_model*);

#ifdef __cplusplus
}
#endif
