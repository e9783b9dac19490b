// Package tuning holds the tables that say how each collective is carried out, and the options and results of the
// autotuner that makes them. It is pure Go and knows no communicator: programs tune one with collectives.Tune.
//
// Nothing here blocks unless its doc says so.
package tuning

import (
	"fmt"
	"strings"

	"github.com/weft-gpu/weft/collectives/plan"
)

// The limits of a Choice.
const (
	MaxCTAs = 256
	// A tile is a multiple of TileUnit bytes.
	TileUnit     = 4 << 10
	MaxTileBytes = 255 * TileUnit
)

// Protocol is how a step's bytes move. Its values are those of collectives.Protocol.
type Protocol uint8

// The protocols.
const (
	Packet Protocol = iota + 1
	Counted
	Bulk
)

func (p Protocol) String() string { return nameOf(p, "packet", "counted", "bulk") }

// Elements groups the dtypes and ops that run at about one speed.
type Elements uint8

// The groups.
const (
	// Copy is any dtype in a collective that has no op.
	Copy Elements = iota + 1
	// Sum32 is a float32 sum, and Sum16 a float16 or bfloat16 sum. They have kernels of their own.
	Sum32
	Sum16
	// General32 is any other reduction of elements of up to 32 bits.
	General32
	// General64 is a reduction of 64-bit elements, of which a packet holds fewer bytes.
	General64
)

func (e Elements) String() string {
	return nameOf(e, "copy", "sum32", "sum16", "general32", "general64")
}

// Buffers says whether a call's buffers allow a direct plan.
type Buffers uint8

// The kinds of buffer.
const (
	// Symmetric buffers are also aligned as a direct plan needs.
	Symmetric Buffers = iota + 1
	Plain
)

func (b Buffers) String() string { return nameOf(b, "symmetric", "plain") }

// Case is the calls that differ only in their size.
type Case struct {
	Collective plan.Collective
	Elements   Elements
	Buffers    Buffers
}

func (c Case) String() string { return fmt.Sprintf("%v %v %v", c.Collective, c.Elements, c.Buffers) }

// Check says why no call has this case.
func (c Case) Check() error {
	switch {
	case !c.Collective.MovesData():
		return fmt.Errorf("collective is %v: want one that moves data", c.Collective)
	case c.Elements < Copy || c.Elements > General64:
		return fmt.Errorf("elements is %v: want copy, sum32, sum16, general32 or general64", c.Elements)
	case c.Buffers != Symmetric && c.Buffers != Plain:
		return fmt.Errorf("buffers is %v: want symmetric or plain", c.Buffers)
	case c.Collective.Reduces() && c.Elements == Copy:
		return fmt.Errorf("elements is copy, and %v reduces: want sum32, sum16, general32 or general64", c.Collective)
	case !c.Collective.Reduces() && c.Elements != Copy:
		return fmt.Errorf("elements is %v, and %v has no op: want copy", c.Elements, c.Collective)
	}
	return nil
}

// Cases lists every case, the most used first.
func Cases() (cases []Case) {
	for _, group := range [][]Elements{{Copy, Sum32}, {Sum16}, {General32}, {General64}} {
		for _, c := range plan.DataCollectives() {
			for _, e := range group {
				if c.Reduces() == (e == Copy) {
					continue
				}
				if c.MayBeDirect() {
					cases = append(cases, Case{c, e, Symmetric})
				}
				cases = append(cases, Case{c, e, Plain})
			}
		}
	}
	return cases
}

// Choice is one way to carry out a call.
type Choice struct {
	Algorithm plan.Algorithm
	Protocol  Protocol
	// CTAs is the most that a rank uses.
	CTAs int
	// TileBytes is the most that a CTA moves of a slice in one round, or 0 for the algorithm's default.
	TileBytes int
}

func (c Choice) String() string {
	text := fmt.Sprintf("%v/%v/%d", c.Algorithm, c.Protocol, c.CTAs)
	if c.TileBytes != 0 {
		text += fmt.Sprintf("/%dK", c.TileBytes>>10)
	}
	return text
}

// RoundsOnce reports whether the choice reduces in rank order and rounds once, whatever the dtype and op.
func (c Choice) RoundsOnce() bool { return c.Algorithm.IsShot() }

// ParseCollective returns the collective with this name, in any case. Barrier has nothing to tune, and is refused.
func ParseCollective(name string) (plan.Collective, error) {
	return plan.ParseCollective(name, plan.DataCollectives())
}

// ParseElements is the inverse of [Elements.String]. It ignores case.
func ParseElements(name string) (Elements, error) { return parse("elements", name, General64) }

// ParseBuffers is the inverse of [Buffers.String]. It ignores case.
func ParseBuffers(name string) (Buffers, error) { return parse("buffers", name, Plain) }

// enum is a type whose values count from 1.
type enum interface {
	~uint8
	fmt.Stringer
}

func parse[T enum](what, name string, last T) (T, error) {
	var names []string
	for value := T(1); value <= last; value++ {
		if strings.EqualFold(strings.TrimSpace(name), value.String()) {
			return value, nil
		}
		names = append(names, value.String())
	}
	return 0, fmt.Errorf("unknown %s %.64q: want one of %s", what, name, strings.Join(names, ", "))
}

func nameOf[T ~uint8](value T, names ...string) string {
	if value < 1 || int(value) > len(names) {
		return fmt.Sprintf("%T(%d)", value, uint8(value))
	}
	return names[value-1]
}
