// What a kernel that fails leaves for the host, whatever kind of call it was. Plain C, so that Go reads it.
#pragma once

enum {
  WEFT_MAX_RANKS = 72,
  // A call header holds the arguments that ranks must agree on, in packets of three words. Go's engine.Header
  // names the fields. The first packet is a header by itself, for calls that have few arguments.
  WEFT_HEADER_PACKETS = 4,
  // The offset of the Watch's peer abort flag in every rank's endpoint.
  WEFT_PEER_ABORT_AT = 0,
};

// A transfer has a sending side and a receiving side, and one launch may be either or both.
enum weft_direction { WEFT_SENDING, WEFT_RECEIVING, WEFT_SIDES };

struct weft_side_report {
  unsigned long long number;  // of the transfer, from 1, or 0 if the launch had not begun this side
  unsigned long long peer;
};

// A rank's page of pinned memory. The kernel fills in the rest, and then the error word.
struct weft_report {
  unsigned long long control, closed[2];  // see Watch
  unsigned long long error;
  unsigned long long call;  // the number of the collective, or 0 for another kind of call
  unsigned long long unused;
  struct weft_side_report sides[WEFT_SIDES];
  // Each rank's header, or for a transfer this rank's and the peer's, for each side in turn. The last word
  // of a packet says whether it had arrived.
  unsigned int headers[WEFT_MAX_RANKS][WEFT_HEADER_PACKETS][4];
};
