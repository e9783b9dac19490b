// A row of the list of kernels, as Go reads it.
#pragma once

// What a kernel does. The engine picks a job, and then the closest kernel that has it.
enum weft_job {
  // These interpret any plan: by packets, by tiles, or leaving the arithmetic to the fabric.
  WEFT_PACKETS,
  WEFT_TILES,
  WEFT_OFFLOADING,
  WEFT_PULLING,
  // These are specialised for one-shot and two-shot plans: in their direct forms, or by packets.
  WEFT_DIRECT_SHOT,
  WEFT_ONE_SHOT,
  WEFT_TWO_SHOT,
  WEFT_SCATTER_SHOT,
  WEFT_GATHER_SHOT,
  // The same, for more than WEFT_BATCH_RANKS ranks.
  WEFT_LARGE_DIRECT_SHOT,
  WEFT_LARGE_ONE_SHOT,
  WEFT_LARGE_TWO_SHOT,
  WEFT_LARGE_SCATTER_SHOT,
  WEFT_LARGE_GATHER_SHOT,
  WEFT_TRANSFERS,
  WEFT_NORM_ROWS,  // a norm with no collective
  // These are loaded with a router.
  WEFT_DISPATCH,
  WEFT_COMBINE,
  // These work between domains.
  WEFT_MOVE,
  WEFT_FOLD,
  WEFT_CONVERT,
  WEFT_TRAILER,
  WEFT_JOBS,
};

// A kernel that is WEFT_FOR_MIXES is loaded only with a mix of a norm's parts. One that is
// WEFT_FOR_WHOLE_ROWS too replaces the other of its job, for a mix that needs whole rows.
enum weft_transports {
  WEFT_ON_CPU = 1,
  WEFT_ON_MAPPED = 2,
  WEFT_ON_FABRIC = 4,
  WEFT_FOR_MIXES = 8,
  WEFT_FOR_WHOLE_ROWS = 16,
};

// In place of a type: float32, float16 and bfloat16.
enum { WEFT_COMMON_FLOATS = -1 };

struct weft_kernel {
  const char* name;
  const char* text;
  void* host;
  int job, fusion;
  // A weft_type and a weft_op, unless the type is 0 and the kernel serves all. A pulling kernel's op is a
  // weft_offload.
  int type, op;
  int transports;
};

#ifdef __cplusplus
extern "C" {
#endif
int weft_list_kernels(const struct weft_kernel** first);
#ifdef __cplusplus
}
#endif
