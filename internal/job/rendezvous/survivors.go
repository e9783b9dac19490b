package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

// ErrExpelled is what Survivors returns to a rank that the others have gone on without.
var ErrExpelled = errors.New("this rank came too late, and the others have gone on without it")

// agreement is the state of Survivors.
//
// A rank proposes a list to the ranks in it: those that have called, less any that their own proposals leave out. It
// proposes only a quorum, so a minority expels nobody, and each of its lists is part of the one before. It decides once
// all in its list have proposed the same, or one of them has decided. So the members of the shortest list that
// anyone decides, decide no other. A rank that holds a longer one has been left out.
//
// A quorum is of the ranks that are not known to have exited, which is safe only if no rank in another team is taken
// for exited. So before a rank proposes, it tells those that it leaves out, and they count it from then on.
type agreement struct {
	ranks  []peerState
	called bool
	// finished is set once this rank has decided or quit.
	finished, expelled bool
	// proposal is this rank's latest, or nil.
	proposal, decision []int
	// idle is the time since any rank took a step.
	idle time.Duration
}

// peerState is what this rank knows of another in the agreement.
type peerState struct {
	called, quit bool
	// parted is set once it has quit, decided or expelled this rank. It closes the group next, and that is no exit:
	// it may be in another team, or have left for want of a quorum.
	parted   bool
	proposal []int
	// waited is how long this rank has waited for its next message.
	waited time.Duration
}

// Survivors has the ranks that call it, and keep answering, agree on who they are. It returns their numbers in
// g, in order, and their group. A rank may call it once on a group, which stays open.
//
// A rank has patience(rank) to call, and then the longest patience of any for each answer. After that it is expelled
// if the rest are a quorum, and gets ErrExpelled. If they are not, they wait the longest patience, and get ErrNoQuorum.
//
// The list may hold a rank that has just died, given up or been expelled, which next then reports lost. Such a rank may
// get a longer list itself, but all others get the same.
func (g *Group) Survivors(ctx context.Context, quorum Quorum, patience func(rank int) time.Duration) (ranks []int, next *Group, err error) {
	limits := make([]time.Duration, g.Size())
	for rank := range limits {
		limits[rank] = patience(rank)
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	defer g.remind(ctx, "Shrink", g.awaitedRanks)()
	m, a := g.mesh, &g.agreement
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case g.closed != nil:
		return nil, nil, g.closed
	case a.expelled:
		return nil, nil, ErrExpelled
	case a.called:
		return nil, nil, errors.New("this rank has already called Survivors on the group")
	}
	a.called, a.ranks[g.rank].called = true, true
	g.tell(g.id, kindCall, nil, g.everyone()...)
	for err == nil {
		list, living := g.nextProposal(quorum, limits), g.living()
		switch {
		case g.closed != nil:
			err = g.closed
		case m.down != nil:
			err = m.down
		case a.expelled:
			err = ErrExpelled
		case a.decision != nil:
			a.finished = true
			g.tell(g.id, kindDecide, a.decision, a.decision...)
			return a.decision, m.newGroup(g.nextID(), g.membersOf(a.decision)), nil
		case ctx.Err() != nil:
			err = fmt.Errorf("the survivors have not agreed, and ranks %v have not answered: %w", g.awaitedRanks(), context.Cause(ctx))
		case list != nil && !slices.Equal(list, a.proposal):
			g.propose(list)
		case list != nil && len(g.awaitedRanks()) == 0:
			a.decision = list
		case !g.dispatching && !quorum.Met(g.present(g.everyone()), living), a.idle > slices.Max(limits):
			err = fmt.Errorf("%w: ranks %v are here, of ranks %v that are not known to have exited",
				ErrNoQuorum, without(g.candidates(), g.awaitedRanks()), living)
		case g.wait(ctx, ticker.C):
			a.idle += tick
			for _, rank := range g.awaitedRanks() {
				a.ranks[rank].waited += tick
			}
		}
	}
	g.quit()
	return nil, nil, err
}

func (g *Group) nextID() groupID { return g.id.child("survivors") }

// tell sends a step to some of g's ranks, on g or on the next group.
func (g *Group) tell(on groupID, k kind, list []int, ranks ...int) {
	f := frame{kind: k, group: on, data: encodeRanks(list)}
	for _, rank := range ranks {
		g.mesh.send(g.members[rank], f, nil)
	}
}

func (g *Group) everyone() []int {
	ranks := make([]int, g.Size())
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

func filter(ranks []int, keep func(rank int) bool) []int {
	return slices.DeleteFunc(slices.Clone(ranks), func(rank int) bool { return !keep(rank) })
}

func holds(ascending []int, rank int) bool {
	_, found := slices.BinarySearch(ascending, rank)
	return found
}

func without(ranks, others []int) []int {
	return filter(ranks, func(rank int) bool { return !holds(others, rank) })
}

// living returns the ranks that a quorum is counted out of.
func (g *Group) living() []int {
	return filter(g.everyone(), func(rank int) bool { return !g.exited[rank] || g.agreement.ranks[rank].parted })
}

func (g *Group) present(ranks []int) []int {
	return filter(ranks, func(rank int) bool { return !g.gone[rank] && !g.agreement.ranks[rank].quit })
}

// unexpelled returns the ranks that this one still listens to.
func (g *Group) unexpelled() []int {
	if g.agreement.proposal == nil {
		return g.everyone()
	}
	return g.agreement.proposal
}

// candidates returns the ranks that this one's next proposal may hold.
func (g *Group) candidates() []int {
	ranks := g.present(g.unexpelled())
	for rank, s := range g.agreement.ranks {
		if s.proposal != nil && holds(ranks, rank) && !slices.Equal(ranks, s.proposal) {
			ranks = filter(ranks, func(rank int) bool { return holds(s.proposal, rank) })
		}
	}
	return ranks
}

// awaitedRanks returns the candidates that have not called, or have not answered this rank's proposal.
func (g *Group) awaitedRanks() []int {
	a := &g.agreement
	return filter(g.candidates(), func(rank int) bool {
		return rank != g.rank && (!a.ranks[rank].called || a.proposal != nil && !slices.Equal(a.ranks[rank].proposal, a.proposal))
	})
}

// nextProposal returns nil while there is no quorum, or a rank may yet call.
func (g *Group) nextProposal(quorum Quorum, limits []time.Duration) []int {
	ranks, candidates, longest := g.agreement.ranks, g.candidates(), slices.Max(limits)
	prompt := filter(candidates, func(rank int) bool {
		return ranks[rank].waited <= limits[rank] || ranks[rank].called && ranks[rank].waited <= longest
	})
	for _, list := range [][]int{prompt, candidates} {
		if quorum.Met(list, g.living()) && !slices.ContainsFunc(list, func(rank int) bool { return !ranks[rank].called }) {
			return list
		}
	}
	return nil
}

// propose lets go of mesh.mu while the expulsions leave this process.
func (g *Group) propose(list []int) {
	a := &g.agreement
	expelled := without(g.unexpelled(), list)
	a.proposal, a.idle = list, 0
	g.tell(g.id, kindExpel, nil, expelled...)
	// They may have decided on an earlier proposal, and gone ahead.
	g.tell(g.nextID(), kindExpel, nil, expelled...)
	g.leaveNext("it has gone on without this rank", expelled)
	var links []*link
	for _, member := range g.membersOf(expelled) {
		links = append(links, g.mesh.peers[member].link)
	}
	g.mesh.mu.Unlock()
	flush(links, false)
	g.mesh.mu.Lock()
	if !a.finished {
		g.tell(g.id, kindPropose, list, list...)
	}
}

// hear applies another rank's message of the agreement, whether or not this rank has called Survivors yet.
func (g *Group) hear(rank int, f frame) {
	a := &g.agreement
	s, list := &a.ranks[rank], decodeRanks(f.data, g.Size())
	s.parted = s.parted || f.kind == kindQuit || f.kind == kindExpel || f.kind == kindDecide
	s.quit = s.quit || f.kind == kindQuit
	if a.finished || a.decision != nil || !holds(g.unexpelled(), rank) {
		return
	}
	s.waited, a.idle = 0, 0
	switch {
	case f.kind == kindCall:
		s.called = true
	case f.kind == kindExpel:
		a.expelled = true
		g.quit()
	case f.kind == kindPropose && holds(list, g.rank):
		s.proposal = list
		for _, caller := range list {
			a.ranks[caller].called = true
		}
	case f.kind == kindDecide && holds(list, g.rank):
		a.decision = list
	}
}

// quit tells the others not to wait for this rank: neither here, nor in the next group if their list holds it.
func (g *Group) quit() {
	if g.agreement.finished {
		return
	}
	g.agreement.finished = true
	g.tell(g.id, kindQuit, nil, g.everyone()...)
	g.leaveNext("it dropped out while the survivors were agreeing", g.everyone())
	g.mesh.retire(g.nextID())
}

// leaveNext tells some ranks to treat this one as lost in the next group, but not as having exited.
func (g *Group) leaveNext(why string, ranks []int) {
	for _, member := range g.membersOf(ranks) {
		g.mesh.send(member, frame{kind: kindLeave, group: g.nextID(), data: []byte(why)}, nil)
	}
}

// encodeRanks turns an ascending list into a bitmap.
func encodeRanks(ranks []int) []byte {
	if len(ranks) == 0 {
		return nil
	}
	bitmap := make([]byte, ranks[len(ranks)-1]/8+1)
	for _, rank := range ranks {
		bitmap[rank/8] |= 1 << (rank % 8)
	}
	return bitmap
}

func decodeRanks(bitmap []byte, size int) (ranks []int) {
	for rank := range min(size, 8*len(bitmap)) {
		if bitmap[rank/8]>>(rank%8)&1 != 0 {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}
