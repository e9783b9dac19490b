package doctor

import (
	"context"
	"fmt"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/selftest/exercise"
)

// shapes lead a call to each kind of kernel: direct, through mailboxes with a ragged tail, and reducing in the fabric.
var shapes = []shape{
	{dtype: cftdev.Float32, count: maxCount, symmetric: true},
	{dtype: cftdev.BFloat16, count: 1021},
	{dtype: cftdev.Int32, count: 256, symmetric: true, inPlace: true},
}

func (e *exam) algorithms(ctx context.Context) {
	if !e.connected(ctx, string(Algorithms)) {
		return
	}
	for _, algorithm := range append([]collectives.Algorithm{collectives.AutoAlgorithm}, plan.Algorithms()...) {
		if algorithm == collectives.Multimem && !e.choice.Mode.Multicast && !e.choice.OwnAccess {
			e.add(Check{Name: algorithm.String(), Status: Unknown, Summary: noOwnAccess})
			continue
		}
		a := e.onDevices(ctx, request{Probe: probeAlgorithm, Algorithm: algorithm})
		c := a.judgeCases(algorithm.String(), "call")
		if c.Status == Pass && algorithm == collectives.Multimem && !e.choice.Mode.Multicast {
			c.Summary += ", on emulated multicast"
		}
		e.add(c)
	}
	e.otherTeams(ctx)
}

// callsOf lists every collective that an algorithm serves, by every protocol that it can use.
func callsOf(algorithm collectives.Algorithm) (calls []call) {
	protocols := []collectives.Protocol{collectives.Packet, collectives.Counted, collectives.Bulk}
	switch algorithm {
	case collectives.AutoAlgorithm:
		protocols = []collectives.Protocol{collectives.AutoProtocol}
	case collectives.Multimem:
		protocols = protocols[1:] // A multicast may tear a packet.
	default:
	}
	for _, collective := range plan.DataCollectives() {
		if algorithm != collectives.AutoAlgorithm && !plan.Serves(algorithm, collective) {
			continue
		}
		for _, protocol := range protocols {
			for _, s := range shapes {
				calls = append(calls, call{collective, algorithm, protocol, s})
			}
		}
	}
	return calls
}

// runAlgorithm forces it call by call. A sweep of package bench for each would load the kernels 17 times over.
func (w *worker) runAlgorithm(ctx context.Context, r request, o *outcome) error {
	if err := w.connect(ctx, r, o); err != nil {
		return err
	}
	var more []exercise.Case
	if r.Algorithm == collectives.AutoAlgorithm {
		more = []exercise.Case{{Name: "Barrier", Run: w.checkBarrier}, {Name: fmt.Sprintf("SendRecv round a ring, %v", shapes[1]), Run: w.checkSendRecv}}
	}
	return w.runCalls(ctx, callsOf(r.Algorithm), more...)
}

func (w *worker) runCalls(ctx context.Context, calls []call, more ...exercise.Case) error {
	w.begin(slow, "the allocation of buffers")
	if err := w.allocate(ctx); err != nil {
		return err
	}
	var cases []exercise.Case
	for i, c := range calls {
		seed := uint64(c.algorithm)<<32 | uint64(i) // What an earlier call left in scratch space must not pass this one.
		cases = append(cases, exercise.Case{Name: c.String(), Run: func(ctx context.Context) error { return w.check(ctx, c, seed) }})
	}
	return w.runCases(ctx, append(cases, more...))
}
