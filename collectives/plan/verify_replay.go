package plan

import "fmt"

// replay takes one round through the steps in one possible order, on symbols. It collects the pairs of accesses
// that conflict. If the waits order every pair as the replay did, every other order gives the same results.
type replay struct {
	*graph
	values  *values
	inPlace bool
	// cells holds each rank's input, output and slots.
	cells []content
	// Entry 0 of these ends a list.
	uses      []use
	conflicts []conflict
	// conflictsOf heads a list for each node, and then for each rank's end.
	conflictsOf []int32
	// openings are the writes that find a slot as an earlier round left it.
	openings []opening
	// lastWriter holds, by rank, the first use of the last move that wrote to it.
	lastWriter []int
	// pairs counts the conflicts that were looked at, with those that need no wait.
	pairs          int
	operands, reds []value
}

// content is the state of a place.
type content struct {
	value value
	slice int32
	// writes lists the last write, or the last run of reds, and reads lists the reads since then.
	writes, reads int32
	// beforeReds lists what that run of reds must follow, and redBase the writes that it adds to.
	beforeReds, redBase int32
	// unsettled says that value does not include the reds yet.
	unsettled bool
}

// use is one access to a place.
type use struct {
	node       node
	move, next int32
	// value is what a red adds.
	value value
	// kind is that of the signal that would follow it, so Released stands for a pointer.
	kind        SignalKind
	writes, red bool
	// answered marks a fetch whose move delivers to the rank that it read. That delivery carries what it fetched.
	answered bool
}

type opening struct{ use, cell int32 }

func newReplay(g *graph) *replay {
	// Most plans write a place about once and read it once.
	cells := g.Ranks * (2*g.Slices + g.Slots)
	return &replay{
		graph: g, values: newValues(g.Ranks), cells: make([]content, cells), conflictsOf: make([]int32, len(g.rankOf)+g.Ranks),
		uses: make([]use, 0, min(2*cells, 4*len(g.arcs))+1), conflicts: make([]conflict, 0, len(g.arcs)),
		lastWriter: make([]int, g.Ranks),
	}
}

func (r *replay) cellAt(p Place) int32 {
	index := p.Index
	if r.isShare(p.Area) {
		index = p.Rank
	}
	switch {
	case p.Area >= Mailbox:
		index += 2 * r.Slices
	case p.Area == Output && !r.inPlace:
		index += r.Slices
	}
	return int32(p.Rank*(2*r.Slices+r.Slots) + index)
}

func (r *replay) ownerOf(cell int32) int32 { return cell / int32(2*r.Slices+r.Slots) }

func (r *replay) describeCell(cell int32) string {
	owner, index := r.ownerOf(cell), int(cell)%(2*r.Slices+r.Slots)
	switch {
	case index >= 2*r.Slices:
		return fmt.Sprintf("rank %d's slot %d", owner, index-2*r.Slices)
	case r.inPlace:
		return fmt.Sprintf("slice %d of rank %d's buffer", index, owner)
	}
	return fmt.Sprintf("slice %d of rank %d's %v", index%r.Slices, owner, Area(index/r.Slices))
}

func (r *replay) run(inPlace bool) error {
	r.reset(inPlace)
	for _, n := range r.order {
		moves := r.step(n).Moves
		for i := range moves {
			if err := r.move(use{node: n, move: int32(i)}, &moves[i]); err != nil {
				return r.fault(n, "%v", err)
			}
		}
	}
	if err := r.checkOutputs(); err != nil {
		return err
	}
	if err := r.end(); err != nil {
		return err
	}
	return r.checkConflicts(0)
}

func (r *replay) reset(inPlace bool) {
	r.inPlace, r.uses, r.openings = inPlace, append(r.uses[:0], use{}), r.openings[:0]
	r.forgetConflicts()
	clear(r.lastWriter)
	for i := range r.cells {
		r.cells[i] = content{value: nothing}
	}
	for rank := range r.Ranks {
		if r.onlyAtRoot(Input) && rank != r.Root {
			continue
		}
		for index := range r.lengthOf(Input) {
			c := &r.cells[r.cellAt(Place{Area: Input, Rank: rank, Index: index})]
			if c.value, c.slice = value(rank), int32(index); r.isShare(Input) {
				c.slice = int32(rank)
			}
		}
	}
}

func (r *replay) move(by use, move *Move) error {
	rank, how := int(r.rankOf[by.node]), inOrder
	r.operands = r.operands[:0]
	firstRead := len(r.uses)
	for _, from := range move.Sources {
		if by.kind = Fetched; from.Rank == rank {
			by.kind = Released
		} else if from.Rank == Everyone {
			how = bySwitch
		}
		first, count := r.Reach(rank, from)
		for from.Rank = first; from.Rank < first+count; from.Rank++ {
			if err := r.read(by, from, move.Slice); err != nil {
				return err
			}
		}
	}
	var err error
	if by.value, err = r.values.fold(how, r.operands); err != nil {
		return err
	}
	by.writes, by.red = true, move.Red
	for _, to := range move.Destinations {
		if by.kind = Delivered; to.Rank == rank {
			by.kind = Released
		}
		if err := r.checkPartial(to, by.value); err != nil {
			return err
		}
		first, count := r.Reach(rank, to)
		for to.Rank = first; to.Rank < first+count; to.Rank++ {
			if err := r.write(by, to, move.Slice); err != nil {
				return err
			}
			r.lastWriter[to.Rank] = firstRead
		}
	}
	reads := r.uses[firstRead:]
	for _, from := range move.Sources {
		first, count := r.Reach(rank, from)
		for i := range count {
			reads[i].answered = r.lastWriter[first+i] == firstRead
		}
		reads = reads[count:]
	}
	return nil
}

func (r *replay) checkPartial(p Place, x value) error {
	if p.Partial != (p.Area == Mailbox && r.values.isPartial(x)) {
		return fmt.Errorf("has Partial %t on %s, which holds %d of %d contributions", p.Partial, describe(p), r.values.counts[x], r.Ranks)
	}
	return nil
}

func (r *replay) record(by use, list *int32) int32 {
	by.next, *list = *list, int32(len(r.uses))
	r.uses = append(r.uses, by)
	return *list
}

// read adds a place's value to the operands.
func (r *replay) read(by use, from Place, slice int) error {
	cell := r.cellAt(from)
	c := &r.cells[cell]
	switch err := r.settle(c); {
	case err != nil:
		return err
	case c.value == nothing:
		return fmt.Errorf("reads %s, which may not have been written", describe(from))
	case int(c.slice) != slice:
		return fmt.Errorf("a move of slice %d reads %s, which holds slice %d", slice, describe(from), c.slice)
	}
	if err := r.checkPartial(from, c.value); err != nil {
		return err
	}
	r.operands = append(r.operands, c.value)
	err := r.follow(c.writes, r.record(by, &c.reads), cell, true)
	if from.Area == Accumulator {
		c.value, c.writes = nothing, 0
	}
	return err
}

func (r *replay) write(by use, to Place, slice int) error {
	cell := r.cellAt(to)
	c := &r.cells[cell]
	switch {
	case !by.red && to.Area == Mailbox && c.writes != 0 && c.reads == 0:
		return fmt.Errorf("overwrites %s, which may not have been read", describe(to))
	case !by.red:
		c.value, c.unsettled = by.value, false
	case c.value == nothing && to.Area != Accumulator:
		return fmt.Errorf("reduces into %s, which may not have been written", describe(to))
	case (c.value != nothing || c.unsettled) && int(c.slice) != slice:
		return fmt.Errorf("reduces slice %d into %s, which holds slice %d", slice, describe(to), c.slice)
	}
	c.slice = int32(slice)

	// Reds do not conflict with each other, so each of a run follows what the first did.
	earlier := c.beforeReds
	if !c.unsettled {
		if earlier = c.reads; earlier == 0 {
			earlier = c.writes
		}
		c.beforeReds, c.redBase, c.unsettled = earlier, c.writes, by.red
		c.writes, c.reads = 0, 0
	}
	this := r.record(by, &c.writes)
	if earlier == 0 && to.Area >= Mailbox {
		r.openings = append(r.openings, opening{this, cell})
	}
	// A red reads what it adds to, even if a pointer has read that since.
	for i := c.redBase; by.red && i != 0; i = r.uses[i].next {
		if r.pairs++; r.uses[i].kind != Released && r.rankOf[r.uses[i].node] != r.rankOf[by.node] {
			return r.unfenced(i, cell)
		}
	}
	return r.follow(earlier, this, cell, true)
}

// settle brings a run of reds into a place's value.
func (r *replay) settle(c *content) (err error) {
	if !c.unsettled {
		return nil
	}
	if r.reds = r.reds[:0]; c.value != nothing {
		r.reds = append(r.reds, c.value)
	}
	for i := c.writes; i != 0; i = r.uses[i].next {
		r.reds = append(r.reds, r.uses[i].value)
	}
	c.value, err = r.values.fold(byReds, r.reds)
	c.unsettled = false
	return err
}

// end checks what a rank leaves to the next call. Its deliveries are all awaited, so that is its slots' contents and
// those of its peers' reads of its buffers that no delivery answers.
func (r *replay) end() error {
	for rank := range r.Ranks {
		first := int32(rank * (2*r.Slices + r.Slots))
		slots := first + int32(2*r.Slices)
		for cell := first; cell < slots; cell++ {
			for i := r.cells[cell].reads; i != 0; i = r.uses[i].next {
				if int(r.rankOf[r.uses[i].node]) != rank && !r.uses[i].answered {
					r.addConflict(len(r.rankOf)+rank, i, cell)
				}
			}
		}
		// Packets are awaited by reading them, and an accumulator is emptied by it.
		for cell := slots; cell < slots+int32(r.Slots); cell++ {
			if c := r.cells[cell]; c.writes != 0 && c.reads == 0 {
				return r.fault(r.uses[c.writes].node, "writes %s, which is never read", r.describeCell(cell))
			}
		}
	}
	return nil
}
