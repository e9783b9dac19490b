package collectives_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// activity is what the ranks are doing when one is killed. It goes on until it fails, and returns why.
type activity struct {
	name string
	// span is the longest that the victim lives once it is armed, on cpu.
	span time.Duration
	run  func(*round) error
}

const (
	whileShrinking = "Shrink"
	// twoInARow kills a second rank while the survivors of the first shrink.
	twoInARow = "two in a row"
)

var activities = []activity{
	{"calls", 20 * time.Millisecond, (*round).call},
	{"Join", 20 * time.Millisecond, func(r *round) error { return r.joinAndClose(false) }},
	{"replays", 20 * time.Millisecond, (*round).replay},
	{whileShrinking, 40 * time.Millisecond, (*round).shrinkAgainAndAgain},
	{"Alloc", 10 * time.Millisecond, (*round).allocate},
	{"idling", 5 * time.Millisecond, (*round).idle},
	{"Close", 500 * time.Microsecond, func(r *round) error { return r.joinAndClose(true) }},
	{twoInARow, 10 * time.Millisecond, (*round).call},
}

// kill is one step of a job's plan. Victims are named by their first rank, which is their process's.
type kill struct {
	activity
	number  int
	victims []int
	delays  []time.Duration
}

// planKills deals out kills to jobs, each of which loses ranks until one is left.
func planKills(total, ranks int, slowness int64) (jobs [][]kill) {
	random := rand.New(rand.NewPCG(6, 9))
	var living []int
	for number := 0; total > 0; number++ {
		if len(living) < 2 {
			living, jobs = random.Perm(ranks), append(jobs, nil)
		}
		k, n := kill{activity: activities[number%len(activities)], number: number}, 1
		if k.name == twoInARow && len(living) > 2 && total > 1 {
			n = 2
		}
		k.victims, living, total = living[:n], living[n:], total-n
		for range n {
			k.delays = append(k.delays, time.Duration(random.Int64N(int64(k.span)*slowness)))
		}
		jobs[len(jobs)-1] = append(jobs[len(jobs)-1], k)
	}
	return jobs
}

func TestProcessesSurviveKills(t *testing.T) {
	testdev.Parallel(t)
	skipUnderMPS(t)
	total, ranks, slowness := scaled(t, 0, 100), 6, int64(1)
	if onGPU(t) {
		total, ranks, slowness = 8, 5, 10
	}
	var notes []string
	for i, kills := range planKills(total, ranks, slowness) {
		t.Run(fmt.Sprint("job ", i), func(t *testing.T) {
			playIfChild(t, func(p *process) { playKills(p, kills) })
			temporary := t.TempDir()
			c := cast{ranks: ranks, environment: []string{"TMPDIR=" + temporary}}
			for _, k := range kills {
				c.killed = append(c.killed, k.victims...)
			}
			notes = append(notes, runProcesses(t, c, nil)...)
			require.Empty(t, made(os.ReadDir(temporary))(t))
		})
	}
	if isChild() || t.Failed() {
		return
	}
	require.Empty(t, made(filepath.Glob("/dev/shm/*weft*"))(t))
	for _, note := range notes {
		if path, ok := strings.CutPrefix(note, "mapped "); ok {
			require.NoFileExists(t, path)
		}
	}
	delays := noticeDelays(t, notes)
	at := func(percent int) time.Duration { return delays[(len(delays)-1)*percent/100].Round(time.Microsecond) }
	t.Logf("from kill to Done, %d times: least %v, median %v, 90%% %v, 99%% %v, most %v", len(delays), at(0), at(50), at(90), at(99), at(100))
	require.Less(t, at(100), patience/2)
}

// noticeDelays returns how long each survivor took to learn of each kill, in order.
func noticeDelays(t *testing.T, notes []string) (delays []time.Duration) {
	killed, done := map[int][]int64{}, map[int][]int64{}
	for _, note := range notes {
		var number int
		var at int64
		for format, times := range map[string]map[int][]int64{"killed %d %d": killed, "done %d %d": done} {
			if _, err := fmt.Sscanf(note, format, &number, &at); err == nil {
				times[number] = append(times[number], at)
			}
		}
	}
	for number, times := range done {
		for _, at := range times {
			delays = append(delays, time.Duration(at-slices.Min(killed[number])))
		}
	}
	require.NotEmpty(t, delays)
	slices.Sort(delays)
	return delays
}

// round is one process's part in a kill.
type round struct {
	*team
	kill
	// members has the process behind each rank of the team.
	members []int
	// random is the same in every process.
	random *rand.Rand
	// armed starts the first victim's clock.
	armed sync.Once
}

func playKills(p *process, kills []kill) {
	r := &round{team: p.join(p.Job)}
	requireTimeSlicingWarning(r.team)
	for rank := range p.Size() {
		r.members = append(r.members, rank)
	}
	for _, k := range kills {
		p.t.Logf("kill %d: processes %v of %v, after %v of %s", k.number, k.victims, r.members, k.delays, k.name)
		r = &round{team: r.team, kill: k, members: r.members, random: rand.New(rand.NewPCG(uint64(k.number), 9))}
		r.play()
	}
	requireUsableDevice(p.t)
}

func (r *round) play() {
	t, p := r.t, r.process
	kept, before := newSums(r.team, true, 3000), r.rank()
	kept.run()
	left := len(r.members) - len(r.victims)
	var noting sync.WaitGroup
	if c := r.comm(); r.name != whileShrinking {
		noting.Go(func() {
			<-c.Done()
			p.note(fmt.Sprint("done ", r.number, time.Now().UnixNano()))
		})
	}
	if err := r.run(r); r.name != whileShrinking {
		r.requireLoss(err)
	}
	r.doom(1)
	for len(r.members) > left {
		requireDone(t, r.comm())
		r.requireLoss(r.outcome(r.rank()))
		r.shrink()
	}
	noting.Wait()
	for _, victim := range r.victims {
		require.NotContains(t, r.members, victim)
	}

	r.requireHolds(r.rank(), kept.dst[before], kept.want)
	asPlain := func(old []cftdev.Buffer) []cftdev.Buffer { return slices.Repeat(old[before:before+1], left) }
	newSumsIn(r.team, asPlain(kept.dst), asPlain(kept.src)).run()
	newSums(r.team, true, 3000).run()
}

// begin lets the kill come, once every rank is ready.
func (r *round) begin() {
	r.armed.Do(func() {
		r.process.meet()
		r.doom(0)
	})
}

var sharedMemoryFile = regexp.MustCompile(`(?m)/dev/shm/\S+$`)

// doom has the i-th victim kill itself after its delay, which aims better than a signal from the parent.
func (r *round) doom(i int) {
	p := r.process
	if i >= len(r.victims) || r.victims[i] != p.Rank() {
		return
	}
	for _, path := range sharedMemoryFile.FindAllString(string(made(os.ReadFile("/proc/self/maps"))(r.t)), -1) {
		p.note("mapped " + path)
	}
	time.AfterFunc(r.delays[i], func() {
		p.note(fmt.Sprint("killed ", r.number, time.Now().UnixNano()))
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // The parent checks how it ended.
	})
}

func (r *round) requireLoss(err error) {
	r.t.Helper()
	var failure *collectives.Error
	require.ErrorIs(r.t, err, collectives.ErrLost)
	require.ErrorAs(r.t, err, &failure)
	require.NotEmpty(r.t, failure.Ranks, "%v", err)
	for _, rank := range failure.Ranks {
		require.Contains(r.t, r.victims, r.members[rank], "members %v: %v", r.members, err)
	}
}

func (r *round) shrink() {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	c := made(r.comm().Shrink(ctx))(r.t)
	var members []int
	for _, rank := range c.ParentRanks() {
		members = append(members, r.members[rank])
	}
	require.True(r.t, slices.IsSorted(members), members)
	require.Equal(r.t, r.process.Rank(), members[c.Rank()])
	r.team, r.members = r.process.teamOf(c), members
}

// attempt makes calls that may fail. If they do not, the first n elements must be right.
func (s *sums) attempt(n int, enqueue func(rank int) error) error {
	s.t.Helper()
	rank := s.rank()
	s.refill()
	err := enqueue(rank)
	if err = errors.Join(err, s.outcome(rank)); err == nil {
		s.requireHolds(rank, s.dst[rank].Slice(0, n), s.want[:n])
	}
	return err
}

// anyRoute leaves out Hierarchical, since a shrunk communicator has no groups.
func (r *round) anyRoute() []collectives.CallOption {
	return forced(r.random.IntN(slices.IndexFunc(routes, func(r route) bool { return r.algorithm == collectives.Hierarchical })))
}

func (r *round) call() (err error) {
	var all []*sums
	for _, n := range []int{50, 4000, 200_000} {
		all = append(all, newSums(r.team, r.random.IntN(3) > 0, n))
	}
	for r.begin(); err == nil; {
		sum, options := pick(r.random, all), r.anyRoute()
		n := int(math.Pow(float64(len(sum.want)), 1-r.random.Float64()/4))
		err = sum.attempt(n, func(rank int) (err error) {
			for range 3 { // Later calls queue behind the one that fails.
				err = errors.Join(err, sum.callPrefix(rank, n, options...))
			}
			return err
		})
	}
	return err
}

func (r *round) replay() (err error) {
	sum := newSums(r.team, true, 5000)
	graphs := r.capture(func(rank int) (err error) {
		for range 5 {
			err = errors.Join(err, sum.call(rank, r.anyRoute()...))
		}
		return err
	})
	for r.begin(); err == nil; {
		err = sum.attempt(len(sum.want), func(rank int) error {
			return errors.Join(graphs[rank].Launch(r.streams[rank]), graphs[rank].Launch(r.streams[rank]))
		})
	}
	return err
}

func (r *round) allocate() error {
	for r.begin(); ; {
		b, err := r.comm().Alloc(r.t.Context(), cftdev.Uint8, 1<<r.random.IntN(25))
		if err != nil {
			return err
		}
		require.NoError(r.t, b.Free())
	}
}

// idle has the odd ranks wait in a call that rank 0 never makes.
func (r *round) idle() error {
	sum := newSums(r.team, true, 1000)
	if r.rank()%2 == 1 {
		sum.callAll()
	}
	r.begin()
	requireDone(r.t, r.comm())
	return r.comm().Err()
}

func (r *round) shrinkAgainAndAgain() error {
	all := len(r.members)
	r.begin()
	for r.shrink(); len(r.members) == all; r.shrink() {
		// The next Shrink, or the kill, may end it.
		if err := errors.Join(r.comm().Barrier(r.streams[r.rank()]), r.outcome(r.rank())); err != nil {
			require.ErrorIs(r.t, err, collectives.ErrAborted)
		}
	}
	return nil
}

var errNeverCame = errors.New("the victim died before it came")

// joinAndClose makes further communicators beside the team's.
func (r *round) joinAndClose(aimAtClose bool) error {
	if !aimAtClose {
		r.begin()
	}
	for i := 0; r.comm().Err() == nil; i++ {
		c, err := r.joinBeside(fmt.Sprint(r.number, "-", i))
		if err == nil {
			r.begin()
			require.NoError(r.t, c.Close())
			continue
		}
		if !strings.Contains(err.Error(), errNeverCame.Error()) {
			r.requireLoss(err)
		}
		break
	}
	requireDone(r.t, r.comm())
	return r.comm().Err()
}

// joinBeside gives up soon after the kill if the ranks have not met, since Join cannot tell a rank that died
// before it came from one that is late.
func (r *round) joinBeside(name string) (*collectives.Comm, error) {
	ctx, cancel := context.WithCancelCause(r.t.Context())
	defer cancel(nil)
	var m meeting
	killed := r.comm().Done()
	go func() {
		<-killed
		if time.Sleep(brief / 2); m.over.Load() {
			time.Sleep(patience)
			cancel(errors.New("Join hangs"))
		}
		cancel(errNeverCame)
	}()
	return r.process.tryJoin(ctx, r.process.another(name, r.rank(), len(r.members)), m.option())
}
