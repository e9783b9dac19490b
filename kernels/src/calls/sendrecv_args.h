// What the host and the kernel that sends and receives agree on. Plain C, so that Go reads it through cgo.
#pragma once

#include "src/frame/args.h"

// A rank has a signal slot for each peer and channel, with a half for each side. These are offsets in a half.
enum {
  // The peer writes these units. Headers go to channel 0, and transfers alternate between the two places.
  WEFT_SENDRECV_HEADERS = 0,
  WEFT_SENDRECV_PEER_PROGRESS = 32,
  WEFT_SENDRECV_HALF_BYTES = 128,
  WEFT_SENDRECV_SLOT_BYTES = WEFT_SIDES * WEFT_SENDRECV_HALF_BYTES,
};

// In each round, each channel moves one tile of the message. The last ones may be short or empty.
struct weft_side {
  unsigned long long buffer, bytes, rounds;
  unsigned int header[3];
  unsigned int peer;  // the rank itself if the launch has no such side, or only copies
  unsigned int channels, tile_bytes;
  // Offsets of channel 0's: its half of a signal slot here and at the peer, and its mailboxes at the
  // receiver.
  unsigned int signals, peer_signals, mail;
  // The offset in the rank's state of the side's ticket, to which each transfer adds WEFT_MAX_CHANNELS. Each
  // channel's progress follows. They take atomics, which scratch space in host memory does not have.
  unsigned int counts;
};

struct weft_sendrecv_args {
  struct weft_args common;  // only what is the same in all of a rank's calls, and launch_id
  struct weft_side sides[WEFT_SIDES];
  unsigned int slots, slot_bytes;  // of each channel; slots is a power of two
};
