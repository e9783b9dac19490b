package plan

// node numbers the steps of all ranks, rank by rank.
type node int32

// arc says that one step must end before another begins.
type arc struct {
	to node
	// kind is 0 if the steps are a rank's own, one after the other.
	kind SignalKind
	back int8
	// passes is how many passes later than the first step's rank the second one's takes it.
	passes int8
}

// graph is a well-formed plan, whose waits match its signals and which can finish one round.
type graph struct {
	*Plan
	// firstOf holds each rank's first node, and then the number of nodes.
	firstOf []node
	rankOf  []int32
	// arcs is sorted by the node that they leave, and firstArc indexes it.
	arcs     []arc
	firstArc []int32
	// order is one in which a single round can take the steps.
	order []node
}

func newGraph(p *Plan) (*graph, error) {
	if err := checkShape(p); err != nil {
		return nil, err
	}
	g := &graph{Plan: p, firstOf: make([]node, p.Ranks+1)}
	for rank, schedule := range p.Schedules {
		g.firstOf[rank+1] = g.firstOf[rank] + node(len(schedule.Steps))
	}
	g.rankOf = make([]int32, g.firstOf[p.Ranks])
	for rank := range p.Ranks {
		for n := g.firstOf[rank]; n < g.firstOf[rank+1]; n++ {
			g.rankOf[n] = int32(rank)
		}
	}
	g.addArcs()
	if err := g.matchSignals(); err != nil {
		return nil, err
	}
	// Lags never fall, so a single round takes its steps in the same order whether it heeds them or not.
	var err error
	g.order, err = g.sort("in one round", func(_ node, a arc) bool { return a.back == 0 })
	return g, err
}

func (g *graph) position(n node) (rank, index int) {
	rank = int(g.rankOf[n])
	return rank, int(n - g.firstOf[rank])
}

func (g *graph) step(n node) *Step {
	rank, index := g.position(n)
	return &g.Schedules[rank].Steps[index]
}

func (g *graph) sender(wait Signal) node { return g.firstOf[wait.Peer] + node(wait.Step) }

func (g *graph) arcsFrom(n node) []arc { return g.arcs[g.firstArc[n]:g.firstArc[n+1]] }

func (g *graph) fault(n node, format string, args ...any) error {
	rank, index := g.position(n)
	return stepFault(rank, index, format, args...)
}

// addArcs gives each step an arc to its rank's next one, and then one to each wait that names it.
func (g *graph) addArcs() {
	nodes := node(len(g.rankOf))
	g.firstArc = make([]int32, nodes+1)
	for n := range nodes {
		for _, wait := range g.step(n).Waits {
			g.firstArc[g.sender(wait)+1]++
		}
	}
	for n := range nodes {
		g.firstArc[n+1] += g.firstArc[n] + 1
	}
	g.arcs = make([]arc, g.firstArc[nodes])
	added := make([]int32, nodes)
	for n := range nodes {
		g.arcs[g.firstArc[n]] = arc{to: n + 1}
		if rank := g.rankOf[n]; n+1 == g.firstOf[rank+1] {
			g.arcs[g.firstArc[n]] = arc{to: g.firstOf[rank], back: 1, passes: 1}
		}
		step := g.step(n)
		for _, wait := range step.Waits {
			from := g.sender(wait)
			added[from]++
			g.arcs[g.firstArc[from]+added[from]] = arc{n, wait.Kind, int8(wait.Back), int8(step.Lag + wait.Back - g.step(from).Lag)}
		}
	}
}

// matchSignals pairs each step's signals with the waits that name it.
func (g *graph) matchSignals() error {
	// given holds one more than the node that has given a signal, until a wait takes it.
	given := make([][Released][maxBack + 1]node, g.Ranks)
	for n := range node(len(g.rankOf)) {
		signals := g.step(n).Signals
		for _, s := range signals {
			mark := &given[s.Peer][s.Kind-1][s.Back]
			if *mark == n+1 {
				return g.fault(n, "signals %v to rank %d twice", s.Kind, s.Peer)
			}
			*mark = n + 1
		}
		for _, a := range g.arcsFrom(n)[1:] {
			mark := &given[g.rankOf[a.to]][a.kind-1][a.back]
			if *mark != n+1 {
				rank, index := g.position(n)
				return g.fault(a.to, "waits for a %v signal from rank %d, step %d, which has none for it", a.kind, rank, index)
			}
			*mark = 0
		}
		for _, s := range signals {
			if given[s.Peer][s.Kind-1][s.Back] != 0 {
				return g.fault(n, "signals %v to rank %d, which does not wait for it", s.Kind, s.Peer)
			}
		}
	}
	return nil
}

// sort orders the nodes along the chosen arcs, or reports a deadlock.
func (g *graph) sort(when string, chosen func(from node, a arc) bool) ([]node, error) {
	nodes := node(len(g.rankOf))
	pending := make([]int32, nodes)
	for n := range nodes {
		for _, a := range g.arcsFrom(n) {
			if chosen(n, a) {
				pending[a.to]++
			}
		}
	}
	order := make([]node, 0, nodes)
	for n := range nodes {
		if pending[n] == 0 {
			order = append(order, n)
		}
	}
	for i := 0; i < len(order); i++ {
		for _, a := range g.arcsFrom(order[i]) {
			if chosen(order[i], a) {
				if pending[a.to]--; pending[a.to] == 0 {
					order = append(order, a.to)
				}
			}
		}
	}
	for n := range nodes {
		if pending[n] == 0 {
			continue
		}
		for _, a := range g.arcsFrom(n)[1:] {
			if chosen(n, a) {
				rank, index := g.position(n)
				return nil, g.fault(a.to, "deadlock %s: waits for rank %d, step %d, which never runs", when, rank, index)
			}
		}
	}
	return order, nil
}

// checkProgress proves that no number of rounds deadlocks.
//
// Any run is part of the endless one, which repeats with every pass. So some run deadlocks just if a cycle of
// arcs adds up to no passes or fewer. Each step is given the least delay, in passes, with which no arc points into
// the past. Those exist unless a cycle is negative, and a cycle of zero is then made of arcs with no slack.
func (g *graph) checkProgress() error {
	// One sweep settles any plan in which no wait is for a later pass. Others may take one for each arc that goes
	// back a round, on their longest chain. Those that need more than this are refused with the deadlocks.
	const maxSweeps = 64
	delays := make([]int32, len(g.rankOf))
	for sweep, settled := 1, false; !settled; sweep++ {
		settled = true
		for _, n := range g.order {
			for _, a := range g.arcsFrom(n) {
				delay := delays[n] - int32(a.passes)
				if delay <= delays[a.to] {
					continue
				}
				if sweep > maxSweeps && a.kind != 0 {
					return g.fault(a.to, "deadlock over many rounds: its wait for rank %d falls further behind in each", g.rankOf[n])
				}
				delays[a.to], settled = delay, false
			}
		}
	}
	_, err := g.sort("over several rounds", func(from node, a arc) bool { return delays[a.to]+int32(a.passes) == delays[from] })
	return err
}

// checkDeliveries proves that a count of bytes from each sender can stand for its Delivered signals.
func (g *graph) checkDeliveries() error {
	// Each of these holds one more than a node, by receiver.
	written, told := make([]node, g.Ranks), make([]node, g.Ranks)
	for rank := range g.Ranks {
		// A rank that never reads its own copy of a multicast need not count them, but it cannot count only some.
		countsOwn := false
		for n := g.firstOf[rank]; n < g.firstOf[rank+1]; n++ {
			for _, s := range g.step(n).Signals {
				countsOwn = countsOwn || s.Kind == Delivered && s.Peer == rank
			}
		}
		for n := g.firstOf[rank]; n < g.firstOf[rank+1]; n++ {
			step := g.step(n)
			for _, s := range step.Signals {
				if s.Kind == Delivered {
					told[s.Peer] = n + 1
				}
			}
			for receiver := range g.receivers(rank, step) {
				if written[receiver] = n + 1; told[receiver] != n+1 && (receiver != rank || countsOwn) {
					return g.fault(n, "writes to rank %d with no delivered signal", receiver)
				}
			}
			for _, s := range step.Signals {
				if s.Kind == Delivered && written[s.Peer] != n+1 {
					return g.fault(n, "signals delivered to rank %d, and writes nothing to it", s.Peer)
				}
			}
		}
	}
	return g.checkDeliveryOrder()
}

// checkDeliveryOrder compares each awaited delivery with the last from its sender. Two that are in order within
// a round are in order between any two rounds just if both are awaited the same number of passes after being sent.
func (g *graph) checkDeliveryOrder() error {
	type delivery struct{ receiver, step, passes int }
	last := make([]delivery, g.Ranks)
	for n := range node(len(g.rankOf)) {
		step := g.step(n)
		for _, wait := range step.Waits {
			if wait.Kind != Delivered {
				continue
			}
			this := delivery{int(g.rankOf[n]) + 1, wait.Step, step.Lag - g.step(g.sender(wait)).Lag}
			switch before := last[wait.Peer]; {
			case before.receiver != this.receiver:
			case before.step > this.step:
				return g.fault(n, "awaits the delivery of rank %d's step %d after that of its step %d", wait.Peer, this.step, before.step)
			case before.passes != this.passes:
				return g.fault(n, "the lags make it await rank %d's deliveries of different rounds out of order", wait.Peer)
			}
			last[wait.Peer] = this
		}
	}
	return nil
}
