// The link check's parameter and memory, for the kernel and for Go.
#pragma once

// Offsets in each rank's endpoint.
enum {
  WEFT_LINK_INBOX = 0,      // a unit that puts write
  WEFT_LINK_OUTBOX = 16,    // a unit that gets read
  WEFT_LINK_FETCHED = 32,   // what this rank's last get or pullRed returned
  WEFT_LINK_DONE = 48,      // the value of this rank's last step that completed
  WEFT_LINK_WATCH = 64,     // a Watch's host control, error word and peer abort flag
  WEFT_LINK_COUNTER = 256,  // of counted puts
  WEFT_LINK_BYTES = 272,
};

enum weft_link_step {
  WEFT_LINK_PUT,
  WEFT_LINK_PUT_MASKED,  // these two leave what a put would
  WEFT_LINK_RED,
  WEFT_LINK_GET,
  WEFT_LINK_PUT_COUNTED,
  WEFT_LINK_MULTICAST_PUT,
  WEFT_LINK_MULTICAST_PUT_COUNTED,
  WEFT_LINK_PULL_SUM,
};

struct weft_link_args {
  unsigned long long home;  // the address of this rank's own offset 0
  unsigned long long base, multicast;
  unsigned shift, ranks, rank;
  unsigned multicasts, counts, own_access;  // what the hardware does
  unsigned step, peer;
  unsigned long long value;  // a put writes it, and then its complement
};
