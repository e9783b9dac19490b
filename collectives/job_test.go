package collectives_test

import (
	"crypto/rand"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// jobsOfWeftRun returns what FromEnv gives each rank that weft run has started on a machine.
func jobsOfWeftRun(t *testing.T, ranks int, machine string) (jobs []collectives.Job) {
	address := "@weft-test-" + rand.Text()
	for name, value := range map[string]string{"SIZE": strconv.Itoa(ranks), "ADDR": address, "RUN_ADDR": address, "RUN_MACHINE": machine} {
		t.Setenv("WEFT_"+name, value)
	}
	for rank := range ranks {
		t.Setenv("WEFT_RANK", strconv.Itoa(rank))
		t.Setenv("WEFT_LOCAL_RANK", strconv.Itoa(rank))
		jobs = append(jobs, collectives.FromEnv())
	}
	return jobs
}

func TestJoinPlansForTheMachineThatWeftRunFound(t *testing.T) {
	const machine = `{"GroupSize":2,"Links":[[0,9,1,1],[9,0,1,1],[1,1,0,9],[1,1,9,0]]}`
	links := [][]float64{{0, 9, 1, 1}, {9, 0, 1, 1}, {1, 1, 0, 9}, {1, 1, 9, 0}}
	own := [][]float64{{0, 1, 1, 1}, {1, 0, 1, 1}, {1, 1, 0, 1}, {1, 1, 1, 0}}
	d := testdev.Shared(t)
	for name, c := range map[string]struct {
		option collectives.Option
		want   plan.Machine
	}{
		"alone":             {collectives.WithAlgorithm(collectives.Hierarchical), plan.Machine{GroupSize: 2, Links: links}},
		"with other groups": {collectives.WithGroupSize(4), plan.Machine{GroupSize: 4, Links: links}},
		"with other links":  {collectives.WithMachine(plan.Machine{Links: own}), plan.Machine{Links: own}},
	} {
		t.Run(name, func(t *testing.T) {
			jobs := jobsOfWeftRun(t, 4, machine)
			comms := allMade(atOnce(len(jobs), func(rank int) (*collectives.Comm, error) {
				return collectives.Join(t.Context(), d, jobs[rank], collectives.WithMaxCTAs(2), c.option)
			}))(t)
			newSums(teamOf(t, comms), true, 100).run()
			assert.Equal(t, c.want, comms[3].GivenMachine())
		})
	}
}

func TestAMachineOfAnotherJobIsNotUsed(t *testing.T) {
	for _, machine := range []string{`{"Links":[[0]]}`, `{`} {
		assert.ErrorContains(t, jobsOfWeftRun(t, 2, machine)[0].Err(), "WEFT_RUN_MACHINE")
	}
	t.Setenv("WEFT_ADDR", "@inner")
	assert.NoError(t, collectives.FromEnv().Err())
}
