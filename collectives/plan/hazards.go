package plan

import "slices"

// hazards derives a plan's signals from its moves. Wherever two accesses to a place conflict, and are not
// both by the owner's pointer, the earlier one's step signals the later one's. It takes every call to be in place
// that may be. It also marks the places that hold partial results.
type hazards struct {
	plan *Plan
	// buffers is the number of a rank's cells that are not slots.
	buffers int
	// cells holds each rank's buffer slices, and then its slots.
	cells    [][]cell
	accesses []access // entry 0 ends a list
	// firstWrites are the writes that find a slot as the last round left it.
	firstWrites []firstWrite
	// unheard holds, per rank, the deliveries that it has not waited for, oldest first.
	unheard [][]access
	// heard holds, per receiver and link, one more than the sender's latest step that it has waited for.
	heard []int32
	// needs holds the same for the step in hand, and needed lists the links that it has set.
	needs  []int32
	needed []link
	edges  []edge
}

// access is a step's use of a place. Its kind is that of the signal that would follow it.
type access struct {
	rank, step int32
	kind       SignalKind
	red        bool
	next       int32
}

type cell struct {
	// writers and readers head lists. The readers are those since the last write.
	writers, readers int32
	// ranks is how many have contributed to the contents.
	ranks  int32
	reused bool
}

type firstWrite struct {
	access
	owner, cell int32
}

// link is a sender and a kind of signal.
type link int32

const linksPerRank = link(Released)

func linkOf(a access) link { return link(a.rank)*linksPerRank + link(a.kind) - 1 }

type edge struct {
	from         access
	to, at, back int32
}

// reset starts on a plan, and keeps the memory of the last.
func (h *hazards) reset(p *Plan) {
	links := p.Ranks * int(linksPerRank)
	h.plan, h.buffers = p, p.Slices
	if p.OutOfPlaceOnly() {
		h.buffers *= 2
	}
	h.cells, h.unheard = emptied(h.cells, p.Ranks), emptied(h.unheard, p.Ranks)
	// Most plans write each rank's share of a slice to a slot or two, with a delivery and a credit for each.
	shares := p.Ranks * p.Slices
	h.accesses = zeroed(slices.Grow(h.accesses[:0], 7*shares), 1)
	h.firstWrites, h.edges = slices.Grow(h.firstWrites[:0], 2*shares), slices.Grow(h.edges[:0], 4*shares)
	h.heard, h.needs = zeroed(h.heard, p.Ranks*links), zeroed(h.needs, links)
}

func (h *hazards) locate(owner int, p Place) (index int, _ *cell) {
	index = p.Index
	switch {
	case p.Area >= Mailbox:
		index += h.buffers
	case h.plan.isShare(p.Area):
		index = owner
	case p.Area == Output && h.plan.OutOfPlaceOnly():
		index += h.plan.Slices
	}
	if cells := h.cells[owner]; index >= len(cells) {
		h.cells[owner] = append(cells, make([]cell, max(2*len(cells), index+1, 3*h.plan.Slices)-len(cells))...)
	}
	return index, &h.cells[owner][index]
}

// follow takes in a rank's latest step.
func (h *hazards) follow(rank, step int, moves []Move) {
	by := access{rank: int32(rank), step: int32(step)}
	for _, move := range moves {
		var ranks int32
		for i := range move.Sources {
			ranks += h.read(by, &move.Sources[i])
		}
		by.red = move.Red
		for i := range move.Destinations {
			h.write(by, &move.Destinations[i], ranks)
		}
	}
	h.wait(by.rank, by.step, 0)
}

func (h *hazards) markPartial(p *Place, ranks int32) {
	p.Partial = p.Area == Mailbox && ranks > 1 && int(ranks) < h.plan.Ranks
}

func (h *hazards) read(by access, p *Place) (ranks int32) {
	by.kind = Fetched
	if p.Rank == int(by.rank) {
		by.kind = Released
	}
	first, n := h.plan.Reach(int(by.rank), *p)
	for owner := first; owner < first+n; owner++ {
		_, c := h.locate(owner, *p)
		h.after(c.writers, by)
		h.push(&c.readers, by)
		ranks += max(c.ranks, 1)
		h.markPartial(p, c.ranks)
	}
	return ranks
}

func (h *hazards) write(by access, p *Place, ranks int32) {
	by.kind = Delivered
	if p.Rank == int(by.rank) {
		by.kind = Released
	}
	h.markPartial(p, ranks)
	first, n := h.plan.Reach(int(by.rank), *p)
	for owner := first; owner < first+n; owner++ {
		index, c := h.locate(owner, *p)
		switch {
		case c.readers != 0: // They follow the writers.
			h.after(c.readers, by)
			c.writers, c.readers, c.reused = 0, 0, true
		case !by.red || !h.accesses[c.writers].red:
			h.after(c.writers, by)
			c.writers = 0
		}
		h.push(&c.writers, by)
		c.ranks = ranks
		if p.Area >= Mailbox && !c.reused {
			h.firstWrites = add(h.firstWrites, firstWrite{by, int32(owner), int32(index)})
		}
		if by.kind == Delivered && !isLast(h.unheard[owner], by) {
			h.unheard[owner] = append(h.unheard[owner], by)
		}
	}
}

func isLast(list []access, a access) bool {
	return len(list) > 0 && list[len(list)-1].rank == a.rank && list[len(list)-1].step == a.step
}

func (h *hazards) push(head *int32, a access) {
	a.next = *head
	*head = int32(len(h.accesses))
	h.accesses = add(h.accesses, a)
}

// after orders an access after all of a list. A rank's own accesses are in order, unless they are in
// different steps and only one is by pointer.
func (h *hazards) after(head int32, later access) {
	for i := head; i != 0; i = h.accesses[i].next {
		a := h.accesses[i]
		if a.rank != later.rank || a.step != later.step && (a.kind == Released) != (later.kind == Released) {
			h.need(a)
		}
	}
}

func (h *hazards) need(a access) {
	l := linkOf(a)
	if h.needs[l] == 0 {
		h.needed = append(h.needed, l)
	}
	h.needs[l] = max(h.needs[l], a.step+1)
}

// wait gives a step the waits that it needs, and reports whether there are any.
func (h *hazards) wait(rank, step, back int32) (waits bool) {
	before := len(h.edges)
	// Waiting for one delivery means waiting for the sender's earlier ones too.
	left := h.unheard[rank][:0]
	for _, a := range h.unheard[rank] {
		if a.step < h.needs[linkOf(a)] {
			h.edges = add(h.edges, edge{a, rank, step, 0})
		} else {
			left = append(left, a)
		}
	}
	h.unheard[rank] = left

	heard := h.heard[int(rank)*len(h.needs):]
	for _, l := range h.needed {
		from := access{rank: int32(l / linksPerRank), step: h.needs[l] - 1, kind: SignalKind(l%linksPerRank) + 1}
		if from.kind != Delivered && h.needs[l] > heard[l] {
			heard[l] = h.needs[l]
			h.edges = add(h.edges, edge{from, rank, step, back})
		}
		h.needs[l] = 0
	}
	h.needed = h.needed[:0]
	return len(h.edges) > before
}

// close gives the step after a rank's last the waits that end its call, and reports whether there are any.
func (h *hazards) close(rank, step int) bool {
	for _, a := range h.unheard[rank] {
		if int(a.rank) != rank {
			h.need(a)
		}
	}
	for _, c := range h.cells[rank][:min(len(h.cells[rank]), h.buffers)] {
		for i := c.readers; i != 0; i = h.accesses[i].next {
			if int(h.accesses[i].rank) != rank {
				h.need(h.accesses[i])
			}
		}
	}
	return h.wait(int32(rank), int32(step), 0)
}

// wrapAround orders each slot's first write after its last readers in the round that last had it.
func (h *hazards) wrapAround() {
	clear(h.heard)
	for i, w := range h.firstWrites {
		earlier := w.access
		earlier.step = -1 // No step of another round is this one.
		h.after(h.cells[w.owner][w.cell].readers, earlier)
		if i+1 == len(h.firstWrites) || h.firstWrites[i+1].rank != w.rank || h.firstWrites[i+1].step != w.step {
			h.wait(w.rank, w.step, int32(h.plan.Sets))
		}
	}
}

// writeSignals lists every edge at both of its steps.
func (h *hazards) writeSignals() {
	firstStep := make([]int32, h.plan.Ranks+1)
	for rank, schedule := range h.plan.Schedules {
		firstStep[rank+1] = firstStep[rank] + int32(len(schedule.Steps))
	}
	type counts struct{ waits, signals int32 }
	sizes := make([]counts, firstStep[h.plan.Ranks])
	for _, e := range h.edges {
		sizes[firstStep[e.to]+e.at].waits++
		sizes[firstStep[e.from.rank]+e.from.step].signals++
	}
	all := arena[Signal]{free: make([]Signal, 2*len(h.edges))}
	for rank, schedule := range h.plan.Schedules {
		for i := range schedule.Steps {
			size := sizes[int(firstStep[rank])+i]
			schedule.Steps[i].Waits, schedule.Steps[i].Signals = all.take(int(size.waits))[:0], all.take(int(size.signals))[:0]
		}
	}
	for _, e := range h.edges {
		sender, receiver := &h.plan.Schedules[e.from.rank].Steps[e.from.step], &h.plan.Schedules[e.to].Steps[e.at]
		sender.Signals = append(sender.Signals, Signal{e.from.kind, int(e.to), int(e.from.step), int(e.back)})
		receiver.Waits = append(receiver.Waits, Signal{e.from.kind, int(e.from.rank), int(e.from.step), int(e.back)})
	}
}
