// The link check's parameter and memory, for the kernel and for Go.
#pragma once

// Offsets in each rank's endpoint.
enum {
  WEFT_LINK_INBOX = 0,     // a unit that puts write
  WEFT_LINK_OUTBOX = 16,   // a unit that gets read
  WEFT_LINK_FETCHED = 32,  // what this rank's last get or pullRed returned
  WEFT_LINK_DONE = 48,     // the value of this rank's last step that completed
  WEFT_LINK_WATCH = 64,    // a Watch's host control, error word and peer abort flag
  WEFT_LINK_ELAPSED = 96,  // the nanoseconds that this rank's last round trips took
  WEFT_LINK_HALVES = 112,  // units of float16s, bfloat16s and float32s that pullReds add
  WEFT_LINK_BFLOATS = 128,
  WEFT_LINK_FLOATS = 144,
  WEFT_LINK_COUNTER = 256,  // of counted puts
  WEFT_LINK_BLOCK = 512,    // what round trips write and read
  WEFT_LINK_BLOCK_BYTES = 2048,
  WEFT_LINK_BYTES = WEFT_LINK_BLOCK + WEFT_LINK_BLOCK_BYTES,
};

enum {
  WEFT_LINK_TRIPS = 64,  // in one launch
  WEFT_LINK_SHARED_BYTES = WEFT_LINK_BLOCK_BYTES + 128,
};

enum weft_link_step {
  WEFT_LINK_PUT,
  WEFT_LINK_PUT_MASKED,  // these two leave what a put would
  WEFT_LINK_RED,
  WEFT_LINK_GET,
  WEFT_LINK_PUT_COUNTED,
  WEFT_LINK_ROUND_TRIPS,
  WEFT_LINK_MULTICAST_PUT,
  WEFT_LINK_MULTICAST_PUT_COUNTED,
  WEFT_LINK_PULL_SUM,
  WEFT_LINK_PULL_HALVES,
  WEFT_LINK_PULL_BFLOATS,
  WEFT_LINK_PULL_FLOATS,
};

struct weft_link_args {
  unsigned long long home;  // the address of this rank's own offset 0
  unsigned long long base, multicast;
  unsigned shift, ranks, rank;
  unsigned multicasts, counts, own_access;  // what the hardware does
  unsigned step, peer;
  unsigned long long value;  // a put writes it, and then its complement
};
