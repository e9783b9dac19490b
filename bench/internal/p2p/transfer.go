package p2p

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weft-gpu/weft/bench/internal/probes"
	"github.com/weft-gpu/weft/bench/internal/report"
	"github.com/weft-gpu/weft/bench/internal/rig"
	"github.com/weft-gpu/weft/internal/selftest/linkspeed"
)

const (
	// A GPU's round trips take milliseconds in all, against a clock that may tick only once a microsecond.
	gpuRoundTrips, cpuRoundTrips = 1000, 20
	// shareAlignment keeps each sender's part of a receiver's memory on whole cache lines.
	shareAlignment = 256
	// seedStride exceeds the units of any payload, so no two units of a run are equal.
	seedStride = 1 << 32
)

// transfer is one payload in one direction.
type transfer struct {
	pair
	seed  uint64
	place int // in the memory of the rank that holds it, in bytes
	count int // its units, or its timed round trips

	elapsed time.Duration
	wrong   int
	faults  []string
}

func (t *transfer) figure(m measure) float64 {
	if m == latency {
		return report.Microseconds(t.elapsed) / float64(2*t.count)
	}
	return float64(t.count*probes.UnitBytes) / float64(t.elapsed.Nanoseconds())
}

// stage is a launch on every rank that sends, or on every rank that receives. All have ended before the next stage.
type stage struct {
	action              linkspeed.Action
	atReceiver          bool
	meets, timed, check bool
}

func (m measure) stages() []stage {
	switch m {
	case latency:
		return []stage{{action: linkspeed.Ping, atReceiver: true, timed: true, check: true}}
	case get:
		return []stage{{action: linkspeed.Fill}, {action: linkspeed.Get, atReceiver: true, timed: true, check: true}}
	default:
		return []stage{{action: linkspeed.Put, meets: m != put, timed: true}, {action: linkspeed.Verify, atReceiver: true, check: true}}
	}
}

// ends returns the rank that launches a stage of a transfer, and its peer.
func (st stage) ends(t *transfer) pair {
	if st.atReceiver {
		return t.reversed()
	}
	return t.pair
}

// exchange sends a new payload in each of some directions at once, and checks them. Unless the measure is one way,
// the directions come in opposite pairs.
func (s *run) exchange(ctx context.Context, m measure, together []pair) ([]*transfer, error) {
	var transfers []*transfer
	for _, p := range together {
		transfers = append(transfers, s.newTransfer(m, p))
	}
	for _, st := range m.stages() {
		own := make([][]*transfer, s.Ranks)
		for _, t := range transfers {
			rank := st.ends(t).from
			own[rank] = append(own[rank], t)
		}
		for rank := range own {
			if len(own[rank]) > 0 && (st.meets || st.action.Waits()) {
				if err := s.network.lowerFlags(rank); err != nil {
					return nil, err
				}
			}
		}
		err := s.team.Each(ctx, func(ctx context.Context, r *rig.Rank) error {
			if len(own[r.Index]) == 0 {
				return nil
			}
			err := s.runStage(ctx, st, own, r.Index)
			if err != nil && len(own[r.Index]) == 1 {
				return fmt.Errorf("with rank %d: %w", st.ends(own[r.Index][0]).to, err)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return transfers, nil
}

func (s *run) newTransfer(m measure, p pair) *transfer {
	s.seed += seedStride
	t := &transfer{pair: p, seed: s.seed, place: flagsBytes, count: s.Bytes / probes.UnitBytes}
	switch {
	case m == allAtOnce:
		share := shareBytes(s.Bytes, s.Ranks)
		t.place, t.count = flagsBytes+share*p.reversed().peerIndex(), share/probes.UnitBytes
	case m == latency && s.machine.GPU():
		t.count = gpuRoundTrips
	case m == latency:
		t.count = cpuRoundTrips
	}
	return t
}

// shareBytes is what each peer gets of a payload when all send at once.
func shareBytes(bytes, ranks int) int {
	return bytes / max(1, ranks-1) / shareAlignment * shareAlignment
}

// runStage makes one rank's launches. own holds each rank's transfers.
func (s *run) runStage(ctx context.Context, st stage, own [][]*transfer, rank int) error {
	endpoint, transfers, action := s.endpoints[rank], own[rank], st.action
	var lanes, flagLanes []linkspeed.Lane
	for _, t := range transfers {
		ends := st.ends(t)
		lane := s.network.lane(ends, t.place, t.place)
		lane.SentSeed, lane.ExpectedSeed = t.seed, t.seed
		if st.action == linkspeed.Ping {
			lane = s.network.flagLane(ends)
			lane.SentSeed, lane.ExpectedSeed = own[ends.to][0].seed, t.seed
			if rank > ends.to {
				action = linkspeed.Pong
			}
		}
		lanes, flagLanes = append(lanes, lane), append(flagLanes, s.network.flagLane(ends))
	}
	sharers := 0
	for other, dev := range s.machine.Ranks {
		if dev == endpoint.Device && len(own[other]) > 0 {
			sharers++
		}
	}
	var meetErr error
	if st.meets { // The host's skew then falls before the transfers, and they overlap.
		_, meetErr = endpoint.launch(linkspeed.Meet, 0, flagLanes, sharers)
	}
	ctas, err := endpoint.launch(action, transfers[0].count, lanes, sharers)
	if err := errors.Join(meetErr, err); err != nil {
		return err
	}
	reports, err := endpoint.collect(ctx, ctas, len(lanes))
	for i, lane := range reports {
		st.note(transfers[i], lane)
	}
	return err
}

func (st stage) note(t *transfer, lane laneReport) {
	if st.timed {
		t.elapsed = lane.elapsed
	}
	if st.check {
		if t.wrong = t.count - lane.matches; st.action == linkspeed.Ping {
			t.wrong++ // The untimed trip is checked too.
		}
	}
	if ends := st.ends(t); lane.fault != "" {
		t.faults = append(t.faults, fmt.Sprintf("rank %d %s rank %d", ends.from, lane.fault, ends.to))
	}
}
