package plan_test

import (
	"math/rand/v2"
	"testing"

	"github.com/weft-gpu/weft/collectives/plan"
)

func BenchmarkPlanningFor72Ranks(b *testing.B) {
	for a := plan.OneShot; a <= plan.Hierarchical; a++ {
		for c := plan.AllReduce; c <= plan.ReduceScatter; c++ {
			b.Run(a.String()+"/"+c.String(), func(b *testing.B) {
				for b.Loop() {
					if _, err := plan.New(plan.Request{Collective: c, Algorithm: a, Ranks: 72, Machine: plan.Machine{GroupSize: 8}}); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}

func BenchmarkOrderingARingOf72(b *testing.B) {
	random := rand.New(rand.NewPCG(1, 2))
	r := plan.Request{Collective: plan.Broadcast, Algorithm: plan.Ring, Ranks: 72}
	r.Machine.Links = linksOf(r.Ranks, func(_, _ int) float64 { return random.Float64() })
	for b.Loop() {
		newPlan(b, r)
	}
}

func BenchmarkVerifyingFor72Ranks(b *testing.B) {
	for a := plan.OneShot; a <= plan.Hierarchical; a++ {
		p := newPlan(b, plan.Request{Collective: plan.AllReduce, Algorithm: a, Ranks: 72, Machine: plan.Machine{GroupSize: 8}})
		b.Run(a.String(), func(b *testing.B) {
			for b.Loop() {
				if err := plan.Verify(p); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
