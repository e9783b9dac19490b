package collectives_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/cpurt"
)

// redundantSteps says why the model finds nothing when a step is left out. See stepName for the keys.
func redundantSteps() map[string]string {
	const vote = "a vote, which orders no memory: it makes threads give up together after a wait has failed"
	const kernelEnd = "the model assumes that a kernel's end is a release and an acquire; CFT does not promise it, so the fence stays"
	const pullRed = "queue_.template pullRed<R::kOp, typename R::Element>(staging_, from, units * kUnitBytes);"
	return map[string]string{
		"warp sync, channel.cuh: if (!Warp::all(heard)) return false;":       vote,
		"warp sync, exchange.cuh: if (!Warp::all(arrived)) return false;":    vote,
		"warp sync, exchange.cuh: return Warp::all(arrived);":                vote,
		"warp sync, packets.cuh: if (!Warp::all(arrived)) return false;":     vote,
		"CTA sync, executor.cuh: if (!Cta::all(channel.port.close() && ok))": vote,

		"warp sync, exchange.cuh: if (channel.greets() && !Warp::all(channel.checkHellos())) return false;": vote,

		"warp sync, packets.cuh: bool ok = !turn.checksHellos || !channel.greets() || Warp::all(channel.checkHellos());": vote,

		"CTA sync, channel.cuh: if (isDirect() && !Cta::all(Cta::rank() != Cta::size() - 1 || watch().peersAlive())) return false;": vote,

		"CTA sync, executor.cuh: if (!Cta::all(!channel.greets() || channel.checkHellos())) return false;": vote,

		"warp sync, port.cuh: " + pullRed: "a Port syncs the warp just before a pullRed and in the flush just after it",
		"submit, port.cuh: " + pullRed:    "it is for the lanes that the model does not follow; the flush submits for the first",

		"warp sync, port.cuh: [[nodiscard]] WEFT_FN bool close() { return static_cast<bool>(queue_.close()); }": "it lets " +
			"a caller reuse the queue's memory at once, and the collectives do not",

		"release generic to fabric, channel.cuh: if (isDirect()) releaseEarlierKernels();":          kernelEnd,
		"acquire fabric to generic, direct.cuh: acquireTransfers();":                                kernelEnd,
		"release generic to fabric, offloading.cuh: if (from.isMailbox()) releaseEarlierKernels();": kernelEnd,
	}
}

// scenario is a run of back-to-back calls.
type scenario struct {
	team    checkedTeam
	trial   trial
	earlier []route
}

func mutationScenarios() (scenarios []scenario) {
	floats := func(c plan.Collective, a collectives.Algorithm, p collectives.Protocol, count int, symmetric bool) trial {
		at := placement{symmetric: symmetric}
		return trial{collective: c, dtype: cftdev.Float32, op: collectives.Sum, count: count, algorithm: a, protocol: p, src: at, dst: at}
	}
	add := func(team checkedTeam, tr trial, earlier ...route) {
		scenarios = append(scenarios, scenario{team, tr, earlier})
	}
	roomy := checkedTeam{ranks: 3, ctas: 1, counts: true, mailBytes: 16 * smallMail}
	cramped := checkedTeam{ranks: 3, ctas: 1, counts: true, mailBytes: smallMail}
	emulating, scrubbing := cramped, roomy
	emulating.counts, scrubbing.firstCall = false, scrubbingCall-1

	small := floats(plan.AllReduce, collectives.TwoShot, collectives.Packet, 3000, false)
	direct := floats(plan.AllReduce, collectives.TwoShot, collectives.Bulk, 6000, true)
	packets, bulk := route{collectives.TwoShot, collectives.Packet}, route{collectives.TwoShot, collectives.Bulk}
	add(roomy, small)
	for _, protocol := range protocols {
		add(cramped, floats(plan.AllReduce, collectives.TwoShot, protocol, 4000, false))
		add(roomy, floats(plan.AllReduce, collectives.Ring, protocol, 10000, false))
	}
	add(emulating, floats(plan.AllReduce, collectives.TwoShot, collectives.Counted, 4000, false))
	add(roomy, floats(plan.ReduceScatter, collectives.OneShot, collectives.Bulk, 3300, true))
	add(roomy, direct, packets, bulk, packets, bulk, packets)
	add(cramped, floats(plan.AllReduce, collectives.Tree, collectives.Counted, 4000, false))
	add(cramped, floats(plan.AllReduce, collectives.Multimem, collectives.Counted, 4000, false))
	pulling := emulating
	pulling.mailBytes = roomy.mailBytes
	add(pulling, floats(plan.AllReduce, collectives.Multimem, collectives.Bulk, 1000, true))
	for _, tr := range []trial{
		floats(plan.AllGather, collectives.Multimem, collectives.Bulk, 1000, true),
		floats(plan.ReduceScatter, collectives.Multimem, collectives.Bulk, 1000, true),
		floats(plan.AllReduce, collectives.Ring, collectives.Counted, 3000, true),
	} {
		tr.inPlace = true
		add(roomy, tr)
	}
	accumulated := floats(plan.AllReduce, collectives.Multimem, collectives.Counted, 8000, false)
	accumulated.dtype = cftdev.Int32
	add(cramped, accumulated)
	add(scrubbing, small, packets, packets, packets)
	add(scrubbing, floats(plan.AllReduce, collectives.TwoShot, collectives.Packet, 1, false), packets, packets, packets)
	return scenarios
}

// play runs the scenario with one step left out, or none, and returns the steps that it came to.
func (s scenario) play(t *testing.T, seed uint64, skipped cpurt.Step) (steps []cpurt.Step, err error) {
	t.Run("", func(t *testing.T) { // Ends the communicator's life.
		s.team.model.Seed = seed
		b := s.team.open(t, collectives.WithSkipped(skipped))
		err = b.attempt(s.trial, s.earlier...)
		steps = b.comms[0].CheckingModel().Steps()
	})
	return steps, err
}

// stepName is the step's action, file and source text.
func stepName(t *testing.T, step cpurt.Step) string {
	t.Helper()
	for _, dir := range []string{"../kernels/src", "../cftdev/include/weft", "../cftdev/include/weft/impl"} {
		source, err := os.ReadFile(filepath.Join(dir, step.File))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		require.NoError(t, err)
		lines := strings.Split(string(source), "\n")
		text := strings.TrimSpace(lines[step.Line-1])
		if strings.Count(string(source), text) > 1 { // The line above tells it from its twins.
			text = strings.TrimSpace(lines[step.Line-2]) + " " + text
		}
		return fmt.Sprintf("%s, %s: %s", step.Action, step.File, text)
	}
	require.FailNow(t, "no such source file", step.File)
	return ""
}

func TestModelMissesNoStepOfTheBuiltInProtocols(t *testing.T) {
	needsCPU(t)
	var steps []cpurt.Step
	users := map[cpurt.Step][]scenario{}
	for _, s := range mutationScenarios() {
		reached, err := s.play(t, 0, cpurt.Step{})
		require.NoError(t, err)
		for _, step := range reached {
			if !slices.Contains(steps, step) {
				steps = append(steps, step)
			}
			users[step] = append(users[step], s)
		}
	}

	// Some steps matter only when one rank runs ahead, which may take many seeds.
	violationWithout := func(step cpurt.Step, seeds uint64) (violation *collectives.ViolationError) {
		for seed := range seeds {
			for _, s := range users[step] {
				if _, err := s.play(t, seed, step); errors.As(err, &violation) {
					return violation
				}
			}
		}
		return nil
	}
	var excused []string
	for _, step := range steps {
		name := stepName(t, step)
		if _, redundant := redundantSteps()[name]; redundant {
			excused = append(excused, name)
			assert.Nil(t, violationWithout(step, 1), "listed as redundant: %s", name)
		} else if violation := violationWithout(step, 40); assert.NotNil(t, violation, "nothing is found without %s", name) {
			t.Logf("%s: %s", name, violation.Rule)
		}
	}
	for name := range redundantSteps() {
		assert.Contains(t, excused, name, "no protocol has this step")
	}
	t.Logf("%d steps, of which %d are redundant", len(steps), len(excused))
}
