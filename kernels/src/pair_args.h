// What the host and the kernel that sends and receives agree on. Plain C, so that Go reads it through cgo.
#pragma once

#include "src/args.h"

// A launch has up to two legs, each one end of a transfer.
enum weft_side { WEFT_SENDING, WEFT_RECEIVING, WEFT_SIDES };

// A rank has a desk for each peer and channel, with a half for each side. These are offsets in a half.
enum {
  // The peer writes these units. Hellos go to channel 0, and transfers alternate between the two.
  WEFT_PAIR_HELLOS = 0,
  WEFT_PAIR_PEER_MARK = 32,
  // The rank keeps these words. Each transfer adds WEFT_MAX_CHANNELS to channel 0's ticket.
  WEFT_PAIR_OWN_MARK = 64,
  WEFT_PAIR_TICKET = 80,
  WEFT_PAIR_HALF_BYTES = 128,
  WEFT_PAIR_DESK_BYTES = WEFT_SIDES * WEFT_PAIR_HALF_BYTES,
};

// In each round, each channel moves one tile of the message. The last ones may be short or empty.
struct weft_leg {
  unsigned long long buffer, bytes, rounds;
  unsigned long long terms;  // what both ends must agree on
  unsigned int peer;         // the rank itself if the launch has no such leg, or only copies
  unsigned int channels, tile_bytes;
  // Offsets of channel 0's: its half desk here and at the peer, and its slots at the receiver.
  unsigned int desk, peer_desk, mail;
};

struct weft_pair_args {
  struct weft_args common;  // only what is the same in all of a rank's calls, and launch_id
  struct weft_leg legs[WEFT_SIDES];
  unsigned int slots, slot_bytes;  // of each channel; slots is a power of two
};

// A failed launch leaves one per side, in place of a collective's hellos.
struct weft_leg_report {
  unsigned long long number;  // from 1, or 0 if the leg never began
  unsigned long long terms, peer_terms;
  unsigned int peer, heard;
};
