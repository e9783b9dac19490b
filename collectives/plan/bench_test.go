package plan_test

import (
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
