package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/weft-gpu/weft/internal/job/peers"
)

// protocolVersion covers all but the handshake, the frame header, offers and verdicts. Those may only gain fields,
// or two versions could not tell each other that they differ.
const protocolVersion = 2

const joinTopic = "Join"

// offer describes a rank to the others during Join.
type offer struct {
	Version, Rank, Size int
	Settings            []Setting `json:",omitempty"`
	// Job is Config.Identity.
	Job string `json:",omitempty"`
	// Rejoins is Config.Rejoins.
	Rejoins bool `json:",omitempty"`
	// Process names the process for people.
	Process string `json:",omitempty"`
	// Host is equal for processes that can reach each other's abstract sockets.
	Host string
	// Unix is the rank's listener for its own host. It is random, so it also tells two claimants of a rank apart.
	Unix string
	// TCP lists host:port for other hosts. An empty host stands for rank 0's, however the reader reached that.
	TCP []string `json:",omitempty"`
	// Secret, which only rank 0 offers, is what ranks prove to each other in the mesh.
	Secret string `json:",omitempty"`
	// Simplex marks the first of a link's two TCP connections, on which only the dialer will send.
	Simplex bool `json:",omitempty"`
}

// MismatchError is a duplicate rank, or two ranks with a different world size, protocol version or setting.
type MismatchError struct {
	Ranks []int
	// Detail names both values and both ranks.
	Detail string
}

func (e *MismatchError) Error() string { return "ranks disagree: " + e.Detail }

func duplicate(a, b offer) *MismatchError {
	return &MismatchError{[]int{a.Rank, b.Rank},
		fmt.Sprintf("two processes claim rank %d: %q and %q", a.Rank, a.Process, b.Process)}
}

// compare returns the first difference between two offers, or nil.
func compare(a, b offer) *MismatchError {
	differ := func(what, ofA, ofB string) *MismatchError {
		return &MismatchError{[]int{a.Rank, b.Rank},
			fmt.Sprintf("%s is %s on rank %d, but %s on rank %d", what, ofA, a.Rank, ofB, b.Rank)}
	}
	if a.Version != b.Version {
		return differ("the protocol version", strconv.Itoa(a.Version), strconv.Itoa(b.Version))
	}
	if a.Size != b.Size {
		return differ("the world size", strconv.Itoa(a.Size), strconv.Itoa(b.Size))
	}
	for _, s := range slices.Concat(a.Settings, b.Settings) {
		if ofA, ofB := a.setting(s.Name), b.setting(s.Name); ofA != ofB {
			return differ(fmt.Sprintf("setting %q", s.Name), ofA, ofB)
		}
	}
	return nil
}

func (o offer) setting(name string) string {
	for _, s := range o.Settings {
		if s.Name == name {
			return strconv.Quote(s.Value)
		}
	}
	return "unset"
}

// verdict is the reason that Join failed, in a form that can be sent to another rank.
type verdict struct {
	Mismatch *MismatchError `json:",omitempty"`
	Absent   []int          `json:",omitempty"`
	Reason   string         `json:",omitempty"`
	Deadline bool           `json:",omitempty"`
	Lost     bool           `json:",omitempty"`
	// Postponed says that ranks which rejoin were waiting for others, and may try again.
	Postponed bool `json:",omitempty"`
}

func verdictOf(err error) *verdict {
	v := &verdict{Reason: err.Error(), Deadline: errors.Is(err, context.DeadlineExceeded), Lost: errors.Is(err, ErrLost)}
	if absent, ok := errors.AsType[*peers.AbsentError](err); ok {
		v.Absent, v.Reason = absent.Ranks, absent.Cause.Error()
	}
	v.Mismatch, _ = errors.AsType[*MismatchError](err)
	return v
}

func (v *verdict) Error() string { return v.Reason }

// Is lets every rank see a timeout or a loss, whichever rank met it first.
func (v *verdict) Is(target error) bool {
	return v.Deadline && target == context.DeadlineExceeded || v.Lost && target == ErrLost
}

// Told returns the error of a peer whose Join failed, if err is how its connection ended, and otherwise nil.
// A rank's own Join may have succeeded by then.
func Told(err error) error {
	if v, ok := errors.AsType[*verdict](err); ok {
		return v.err()
	}
	return nil
}

// err returns the error that the verdict was made of.
func (v *verdict) err() error {
	switch {
	case v.Mismatch != nil:
		return v.Mismatch
	case len(v.Absent) > 0:
		return absentFromJoin(v, v.Absent...)
	default:
		return v
	}
}

func absentFromJoin(cause error, ranks ...int) error {
	return &peers.AbsentError{Topic: joinTopic, Ranks: ranks, Cause: cause}
}
