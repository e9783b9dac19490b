package engine

/*
#include "list.h"
#include "src/calls/fused_args.h"
*/
import "C"

import (
	"fmt"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/device"
)

// A rank with symmetric buffers cannot know that its peers have them too. So its kernel offers the direct plan, and if the
// ranks decline, it falls back on the plan that those with plain buffers have already begun.

// launchRoutes launches a call with its fallback, if it has one. prepare fills in r.launch, and returns its arguments.
func (r *Rank) launchRoutes(s *device.Stream, call *Call, prepare func(*Call) *C.struct_weft_args) error {
	captured, err := r.begin(s, call.continues)
	if err != nil {
		return err
	}
	own := &r.call
	*own = *call
	args := prepare(own)
	if !call.ZeroCopy || len(r.team.Ranks) == 1 {
		return r.submit(s, args, captured, false)
	}
	own.plain()
	own.Choice, own.form, own.program, own.continues = call.fallback.Choice, call.fallback.form, call.fallback.program, true
	if r.launch.Kernel == r.kernels.find(C.WEFT_DIRECT_SHOT, call) {
		args = r.pair(own, prepare)
	}
	held := args.fallback != C.WEFT_SECOND_LAUNCH
	if err = r.submit(s, args, captured, false); err != nil || held {
		return err
	}
	if err = r.submit(s, prepare(own), captured, true); err != nil {
		return fmt.Errorf("%w: %w", ErrPartlyQueued, err)
	}
	return nil
}

// pair adds a fallback to the launch of a specialised direct kernel, if that holds its body. It returns the new arguments.
func (r *Rank) pair(fallback *Call, prepare func(*Call) *C.struct_weft_args) *C.struct_weft_args {
	launch, both := r.launch, &r.pairedArgs
	copy(bytesOf(&both.first), launch.Args)
	prepare(fallback)
	copy(bytesOf(&both.second), r.launch.Args)
	first := &both.first.common
	switch p := fallback.program; {
	case p.offloads || p.multicasts:
	case fallback.Protocol != Packet:
		first.fallback = C.WEFT_HELD_TILES
	case fallback.family() == 0, r.needsWholeRows(fallback):
		first.fallback = C.WEFT_HELD_PACKETS
	case both.second.cut.blocks != 0 && fallback.Collective == plan.AllReduce:
		first.fallback = C.WEFT_HELD_PACKETS + C.uint(fallback.Algorithm-plan.OneShot)
	}
	if first.fallback != C.WEFT_SECOND_LAUNCH {
		launch.CTAs = max(launch.CTAs, r.launch.CTAs)
	}
	launch.Args = bytesOf(both)
	r.launch = launch
	return first
}
