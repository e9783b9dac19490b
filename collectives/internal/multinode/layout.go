package multinode

import (
	"cmp"
	"slices"
)

// layout deals a chunk of a call out to the ranks. The chunk is cut into a block for each rank, its owner, who
// does the arithmetic between domains. Within each domain the members hold equal runs of the blocks.
//
// Where domains are equal, a block's owner and all of its holders have the same place in their domains, so
// each rank talks only to that rail.
type layout struct {
	domains [][]int
	// owners is by block, and blocks by rank.
	owners, blocks []int
	// This rank is member index of domain.
	domain, index int
}

func newLayout(domains [][]int, rank int) layout {
	type position struct{ rank, index, size int }
	l := layout{domains: domains}
	var positions []position
	for domain, members := range domains {
		for index, member := range members {
			positions = append(positions, position{member, index, len(members)})
			if member == rank {
				l.domain, l.index = domain, index
			}
		}
	}
	slices.SortStableFunc(positions, func(a, b position) int { return cmp.Compare(a.index*b.size, b.index*a.size) })
	l.blocks = make([]int, len(positions))
	for block, s := range positions {
		l.owners, l.blocks[s.rank] = append(l.owners, s.rank), block
	}
	return l
}

// flatLayout makes each rank a domain, so that owners see every rank's own values, in rank order.
func flatLayout(ranks, rank int) layout {
	domains := make([][]int, ranks)
	for r := range domains {
		domains[r] = []int{r}
	}
	return newLayout(domains, rank)
}

// run is how many blocks each member of a domain holds. The last ones may hold padding instead.
func (l *layout) run(domain int) int {
	return int(ceilDiv(int64(len(l.owners)), int64(len(l.domains[domain]))))
}

// held returns the owners of the blocks that this rank holds.
func (l *layout) held() []int {
	run, all := l.run(l.domain), len(l.owners)
	return l.owners[min(l.index*run, all):min((l.index+1)*run, all)]
}

// holders returns the rank that holds an owner's block in each domain.
func (l *layout) holders(owner int) []int {
	holders := make([]int, len(l.domains))
	for domain, members := range l.domains {
		holders[domain] = members[l.blocks[owner]/l.run(domain)]
	}
	return holders
}

func (l *layout) even() bool {
	return !slices.ContainsFunc(l.domains, func(members []int) bool { return len(members) != len(l.domains[0]) })
}
