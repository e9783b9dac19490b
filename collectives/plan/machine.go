package plan

// Machine is what a planner knows of how a team's ranks are linked. The zero Machine is one group with
// equal links.
type Machine struct {
	// GroupSize is the number of consecutive ranks in each group, or 0 if the team is not divided.
	GroupSize int
	// GroupMulticast says that a multicast reaches the sender's group, and not the whole team.
	GroupMulticast bool
	// Links[a][b] is the quality of the link from rank a to rank b, such as its bandwidth, or nil if unknown.
	Links [][]float64
}
