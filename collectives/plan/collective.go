package plan

import (
	"fmt"
	"slices"
	"strings"
)

// Collective is an operation that every rank of a team takes part in.
type Collective uint8

// The collectives. The zero Collective is invalid.
const (
	AllReduce Collective = iota + 1
	AllGather
	ReduceScatter
	Broadcast
	Reduce
	AllToAll
	Barrier
	Gather
	Scatter
)

// Buffer is the shape of a collective's input or output. A call's count is the length of one part.
type Buffer struct {
	// PerRank says that the buffer has a part for each rank. Otherwise it is one part.
	PerRank bool
	// RootOnly says that only the root has the buffer.
	RootOnly bool
}

// Parts returns how many parts the buffer has in a team of so many ranks.
func (b Buffer) Parts(ranks int) int {
	if b.PerRank {
		return ranks
	}
	return 1
}

// On reports whether a rank has the buffer.
func (b Buffer) On(rank, root int) bool { return !b.RootOnly || rank == root }

// traits describe a collective. The rest of Weft works out what it needs from them.
type traits struct {
	name, summary   string
	input, output   Buffer
	reduces, noData bool
	// algorithms have a plan for the collective, and direct have a direct one too.
	algorithms, direct []Algorithm
}

var table = [...]traits{
	AllReduce: {
		name: "AllReduce", summary: "every rank gets the reduction of all inputs", reduces: true,
		algorithms: Algorithms(), direct: []Algorithm{OneShot, TwoShot, Ring, Multimem},
	},
	AllGather: {
		name: "AllGather", summary: "every rank gets all inputs, in rank order", output: Buffer{PerRank: true},
		algorithms: Algorithms(), direct: []Algorithm{OneShot, TwoShot, Ring, Multimem},
	},
	ReduceScatter: {
		name: "ReduceScatter", summary: "each rank gets its share of the reduction", reduces: true, input: Buffer{PerRank: true},
		algorithms: Algorithms(), direct: []Algorithm{OneShot, TwoShot, Multimem},
	},
	Broadcast: {
		name: "Broadcast", summary: "every rank gets the root's input", input: Buffer{RootOnly: true},
		algorithms: []Algorithm{OneShot, Ring, Tree, Multimem}, direct: []Algorithm{OneShot, Multimem},
	},
	Reduce: {
		name: "Reduce", summary: "the root gets the reduction of all inputs", reduces: true, output: Buffer{RootOnly: true},
		algorithms: []Algorithm{OneShot, TwoShot, Ring, Tree, Multimem}, direct: []Algorithm{OneShot, Multimem},
	},
	AllToAll: {
		name: "AllToAll", summary: "each rank gets its share of every input", input: Buffer{PerRank: true}, output: Buffer{PerRank: true},
		algorithms: []Algorithm{OneShot}, direct: []Algorithm{OneShot},
	},
	Barrier: {
		name: "Barrier", summary: "no rank goes on until all have arrived", noData: true,
		algorithms: []Algorithm{OneShot}, direct: []Algorithm{OneShot},
	},
	Gather: {
		name: "Gather", summary: "the root gets all inputs, in rank order", output: Buffer{PerRank: true, RootOnly: true},
		algorithms: []Algorithm{OneShot},
	},
	Scatter: {
		name: "Scatter", summary: "each rank gets its share of the root's input", input: Buffer{PerRank: true, RootOnly: true},
		algorithms: []Algorithm{OneShot},
	},
}

// CollectiveLimit is the length of an array that any Collective can index.
const CollectiveLimit = len(table)

// Collectives lists the collectives.
func Collectives() (all []Collective) {
	for c := range Collective(CollectiveLimit) {
		if c.Valid() {
			all = append(all, c)
		}
	}
	return all
}

// DataCollectives lists the collectives that move data, which are all but Barrier.
func DataCollectives() []Collective {
	return slices.DeleteFunc(Collectives(), func(c Collective) bool { return !c.MovesData() })
}

// ParseCollective returns the one of some collectives that has this name, in any case.
func ParseCollective(name string, among []Collective) (Collective, error) {
	for _, c := range among {
		if strings.EqualFold(strings.TrimSpace(name), c.String()) {
			return c, nil
		}
	}
	return 0, fmt.Errorf("unknown collective %.64q: want %s", name, List(among))
}

// List spells some collectives as a command line takes them, such as "allreduce, reduce or barrier".
func List(some []Collective) string { return strings.ToLower(either(some)) }

func either[T fmt.Stringer](values []T) string {
	var names []string
	for _, value := range values {
		names = append(names, value.String())
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " or " + names[last]
	}
	return strings.Join(names, "")
}

// traits has the empty first row stand for every invalid collective.
func (c Collective) traits() *traits {
	if int(c) >= len(table) {
		c = 0
	}
	return &table[c]
}

// Valid reports whether c is one of the collectives.
func (c Collective) Valid() bool { return c.traits().name != "" }

func (c Collective) String() string {
	if !c.Valid() {
		return fmt.Sprintf("Collective(%d)", uint8(c))
	}
	return c.traits().name
}

// Summary says in a clause what the collective does.
func (c Collective) Summary() string { return c.traits().summary }

// MovesData reports whether the collective is valid and has buffers.
func (c Collective) MovesData() bool { return c.Valid() && !c.traits().noData }

// Reduces reports whether the collective takes an op.
func (c Collective) Reduces() bool { return c.traits().reduces }

// Input returns the shape of the collective's input.
func (c Collective) Input() Buffer { return c.traits().input }

// Output returns the shape of the collective's output.
func (c Collective) Output() Buffer { return c.traits().output }

// Rooted reports whether the collective has a root.
func (c Collective) Rooted() bool { return c.Input().RootOnly || c.Output().RootOnly }

// PerRank reports whether either buffer has a part for each rank.
func (c Collective) PerRank() bool { return c.Input().PerRank || c.Output().PerRank }

// Unicast reports whether each part of an input goes, unchanged, to one rank.
func (c Collective) Unicast() bool {
	return c.PerRank() && !c.Reduces() && (c.Input().PerRank || c.Output().RootOnly)
}

// MayBeDirect reports whether any plan of the collective reaches into the peers' own buffers.
func (c Collective) MayBeDirect() bool { return len(c.traits().direct) > 0 }

// Parts returns how many parts the longer buffer has in a team of so many ranks.
func (c Collective) Parts(ranks int) int { return Buffer{PerRank: c.PerRank()}.Parts(ranks) }

// Source says where a part of a rank's output comes from: which part of which rank's input. The origin of
// a reduction is [Everyone].
func (c Collective) Source(rank, root, part int) (origin, inputPart int) {
	if c.Input().PerRank {
		inputPart = rank
	}
	switch {
	case c.Reduces():
		return Everyone, inputPart
	case c.Output().PerRank:
		return part, inputPart
	default:
		return root, inputPart
	}
}

// BusFactor turns bytes of the longer buffer per second into the bus bandwidth of nccl-tests.
func (c Collective) BusFactor(ranks int) float64 {
	others := float64(ranks-1) / float64(ranks)
	switch {
	case c.PerRank():
		return others
	case c.Rooted():
		return 1
	default:
		return 2 * others
	}
}

// Serves reports whether the algorithm has a plan for the collective.
func Serves(a Algorithm, c Collective) bool { return slices.Contains(c.traits().algorithms, a) }

// CanBeDirect reports whether the algorithm has a direct plan for the collective.
func CanBeDirect(c Collective, a Algorithm) bool { return slices.Contains(c.traits().direct, a) }
