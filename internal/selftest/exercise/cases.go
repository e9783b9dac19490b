package exercise

import (
	"context"
	"fmt"
	"slices"

	"github.com/weft-gpu/weft/collectives"
)

// Case is one launch on every rank, compared with the reference. After an ErrWrong the rig is still usable.
type Case struct {
	Name string
	Run  func(context.Context) error
}

// Suite is the cases of some related operations.
type Suite struct {
	Name  string
	Cases func(*Rig) []Case
}

// Suites together use every operation. Each needs a new Rig.
var Suites = []Suite{
	{"puts and gets", (*Rig).PutsAndGets},
	{"reductions", func(r *Rig) []Case { return append(r.ReductionsByGroup(), r.ReductionsByType()...) }},
	{"handoffs", (*Rig).Handoffs},
	{"barriers", (*Rig).Barriers},
	{"full queues", (*Rig).Floods},
}

var forms = []Form{0, multicast, counted, multicast | counted}

func (f Form) prefix() string {
	return [...]string{multicast: "multicast ", counted: "counted ", multicast | counted: "counted multicast "}[f]
}

// PutsAndGets moves every rank's lanes to every rank.
func (r *Rig) PutsAndGets() (cases []Case) {
	for _, c := range coops {
		add := func(name string, action Action, form Form, mask uint32) {
			args := Args{Action: action, Form: form, Mask: mask, LaneBytes: uint32(c.laneBytes)}
			cases = append(cases, Case{fmt.Sprintf("%s%s by a %s", form.prefix(), name, c.name), func(ctx context.Context) error {
				in, before := r.randomBytes(c.bytes()), r.randomBytes(len(r.ranks)*c.bytes())
				return r.check(ctx, "transfers_"+c.name, args, in, before, func(rank int) []byte {
					want := slices.Concat(in...)
					for i := range want {
						if mask>>(i%16)&1 == 0 {
							want[i] = before[rank][i]
						}
					}
					return want
				})
			}})
		}
		for _, form := range forms {
			if r.atomic || form&counted == 0 {
				add("put", actionPut, form, 0xffff)
			}
		}
		add("masked put", actionPutMasked, 0, 0x007f)
		add("masked put", actionPutMasked, multicast, 0x8421)
		add("get", actionGet, 0, 0xffff)
	}
	return cases
}

// ReductionsByType has every red and pullRed that the hardware has.
func (r *Rig) ReductionsByType() (cases []Case) {
	for _, e := range reducibles {
		for o := range e.lastOp + 1 {
			cases = append(cases, r.reductions("reductions_"+e.name, warpCoop, e, o)...)
		}
	}
	return cases
}

// ReductionsByGroup has one reduction by a thread, a warp and a CTA.
func (r *Rig) ReductionsByGroup() (cases []Case) {
	for _, c := range coops {
		cases = append(cases, r.reductions("transfers_"+c.name, c, reducibles[0], opSum)...)
	}
	return cases
}

func (r *Rig) reductions(kernel string, c coop, e reducible, o op) (cases []Case) {
	add := func(name string, action Action, form Form) {
		args := Args{Action: action, Form: form, Op: uint32(o), LaneBytes: uint32(c.laneBytes)}
		cases = append(cases, Case{fmt.Sprintf("%s%s %v of %s by a %s", form.prefix(), name, o, e.name, c.name), func(ctx context.Context) error {
			in, before := r.operands(c, e), r.operands(c, e)
			total := e.reduce(o, in...)
			return r.check(ctx, kernel, args, in, before, func(rank int) []byte {
				if action == actionPullRed {
					return total
				}
				return e.reduce(o, before[rank], total)
			})
		}})
	}
	if e.red && r.atomic {
		for _, form := range forms {
			add("red", actionRed, form)
		}
	}
	if e.pull && c != threadCoop {
		add("pullRed", actionPullRed, 0)
	}
	return cases
}

func (r *Rig) operands(c coop, e reducible) [][]byte {
	// A switch may flush subnormals.
	first := r.ranks[0].comm
	subnormals := !first.Device().Info().GPU || !first.TransportInfo().HardwareMulticast
	data := make([][]byte, len(r.ranks))
	for rank := range data {
		data[rank] = mapWords(make([]byte, c.bytes()), e.size, func(i int, _ uint64) uint64 {
			return e.draw(r.random, i, rank, len(data), subnormals)
		})
	}
	return data
}

// Handoffs passes data round the ring of ranks, with each pairing of fences.
func (r *Rig) Handoffs() (cases []Case) {
	names := [...]string{putThenLoad: "put then load", storeThenGet: "store then get", putThenGet: "put then get", ownPut: "put to its own rank"}
	for _, c := range coops {
		for action, name := range names {
			args := Args{Action: Action(action), LaneBytes: uint32(c.laneBytes), Rounds: uint32(r.rounds)}
			cases = append(cases, Case{fmt.Sprintf("%s by a %s", name, c.name), func(ctx context.Context) error {
				in, ranks := r.randomBytes(c.bytes()), len(r.ranks)
				return r.check(ctx, "handoffs_"+c.name, args, in, nil, func(rank int) []byte {
					origin, added := (rank+ranks-r.rounds%ranks)%ranks, r.rounds
					if args.Action == ownPut {
						origin, added = rank, 1
					}
					return mapWords(in[origin], 4, func(_ int, word uint64) uint64 { return word + uint64(added) })
				})
			}})
		}
	}
	return cases
}

// barrierTeam says which ranks take part in a barrier.
type barrierTeam struct {
	name    string
	args    Args
	members func(rank, peer int) bool
}

func barrierTeams(ranks int) []barrierTeam {
	everyone := func(int, int) bool { return true }
	teams := []barrierTeam{
		{"barrier of all ranks", Args{Mask: uint32(ranks)}, everyone},
		{"multicast barrier of all ranks", Args{Mask: uint32(ranks), Form: multicast}, everyone},
	}
	if small := SmallestGroup(ranks); small < ranks {
		large := ranks / small
		teams = append(teams,
			barrierTeam{fmt.Sprintf("barrier in groups of %d", large), Args{Mask: uint32(large)},
				func(rank, peer int) bool { return rank/large == peer/large }},
			barrierTeam{fmt.Sprintf("barrier across groups of %d", small), Args{Mask: uint32(small), Op: 1},
				func(rank, peer int) bool { return rank%small == peer%small }})
	}
	return teams
}

// SmallestGroup returns the smallest size above 1 that divides the ranks, or 1 for a lone rank.
func SmallestGroup(ranks int) int {
	size := min(2, ranks)
	for ranks%size != 0 {
		size++
	}
	return size
}

// Barriers runs barriers in teams of several shapes. Its cases must run in order, and replace the rig's reservation.
func (r *Rig) Barriers() (cases []Case) {
	for _, team := range barrierTeams(len(r.ranks)) {
		for i, c := range coops {
			cases = append(cases, Case{fmt.Sprintf("%s by a %s", team.name, c.name), func(ctx context.Context) error {
				// A barrier keeps its state between launches, so each team needs a new one.
				if i == 0 {
					if err := r.Reserve(ctx, collectives.Needs{Barriers: threadCoop.groups(), Multicast: true, OwnAccess: true}); err != nil {
						return err
					}
				}
				return r.checkBarrier(ctx, c, team)
			}})
		}
	}
	return cases
}

func (r *Rig) checkBarrier(ctx context.Context, c coop, team barrierTeam) error {
	in, rounds := r.randomBytes(c.bytes()), uint64(r.rounds)
	args := team.args
	args.LaneBytes, args.Rounds = uint32(c.laneBytes), uint32(rounds)
	return r.check(ctx, "barriers_"+c.name, args, in, nil, func(rank int) []byte {
		return mapWords(in[0], 4, func(i int, _ uint64) (sum uint64) {
			for peer := range in {
				if team.members(rank, peer) {
					sum += wordAt(in[peer], 4, i)
				}
			}
			return sum * (rounds * (rounds + 1) / 2)
		})
	})
}

// Floods issues more transfers than a queue may have in flight, with no flush.
func (r *Rig) Floods() []Case {
	flood := func(name string, action Action, limit int) Case {
		rounds := limit/ctaCoop.laneBytes + 100
		args := Args{Action: action, LaneBytes: uint32(ctaCoop.laneBytes), Rounds: uint32(rounds)}
		return Case{fmt.Sprintf("%d MiB of %s with no flush", limit>>20, name), func(ctx context.Context) error {
			in, ranks := r.randomBytes(ctaCoop.bytes()), len(r.ranks)
			return r.check(ctx, "flood_cta", args, in, nil, func(rank int) []byte {
				if action == actionGet {
					return in[(rank+1)%ranks]
				}
				return mapWords(in[(rank+ranks-1)%ranks], 8, func(_ int, word uint64) uint64 { return word * uint64(rounds) })
			})
		}}
	}
	gets := flood("gets", actionGet, 1<<20)
	if !r.atomic {
		return []Case{gets}
	}
	return []Case{flood("reds", actionRed, 16<<20), gets}
}
