package p2p

import (
	"context"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/bench/internal/params"
	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/selftest/linkspeed"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
)

// raggedPayload ends in a part of a tile, on a GPU and on cpu.
const raggedPayload = 68<<10 + 48

func smallConfig(t *testing.T, ranks int) Config {
	t.Helper()
	return Config{Ranks: ranks, Devices: []string{testdev.Shared(t).Info().ID}, Bytes: raggedPayload, Repeats: 2, Timeout: time.Minute}
}

func textOf(t *testing.T, results *Results) string {
	t.Helper()
	var out strings.Builder
	require.NoError(t, results.WriteText(&out))
	return out.String()
}

func requireMeasured(t *testing.T, c Cell) {
	t.Helper()
	require.Equal(t, Measured, c.Status, "%+v", c)
	for _, m := range allMeasures {
		require.NotNil(t, *c.figure(m), "%s of %+v", m, c)
		require.Positive(t, **c.figure(m))
	}
}

func TestMeasuresEveryPairAndSaves(t *testing.T) {
	config := smallConfig(t, 3)
	config.JSONPath = filepath.Join(t.TempDir(), "links.json")
	results, err := Run(t.Context(), config)
	require.NoError(t, err)
	require.Len(t, results.Cells, 6)
	for _, c := range results.Cells {
		requireMeasured(t, c)
		assert.Equal(t, c, *results.cell(c.pair()))
	}
	assert.Empty(t, results.Outliers, "ranks on one device are not compared")
	text := textOf(t, results)
	for _, want := range []string{"say nothing about links", results.Devices[0].Name, "# Transport   " + results.Transport.Name, "Wrong payloads : 0 OK"} {
		assert.Contains(t, text, want)
	}

	saved, err := os.ReadFile(config.JSONPath)
	require.NoError(t, err)
	var loaded Results
	require.NoError(t, json.Unmarshal(saved, &loaded))
	assert.Equal(t, "weft-p2p", loaded.Format)
	assert.Equal(t, 1, loaded.Version)
	assert.Equal(t, results.Cells, loaded.Cells)
	assert.Equal(t, text, textOf(t, &loaded))
	table, err := os.ReadFile(strings.TrimSuffix(config.JSONPath, "json") + "csv")
	require.NoError(t, err)
	assert.Equal(t, 1+6*len(allMeasures), strings.Count(string(table), "\n"))
}

func TestBetweenGPUs(t *testing.T) {
	testdev.RequireGPUs(t, 2)
	results, err := Run(t.Context(), Config{Warmup: 1, Class: func(from, to string) string { return from + to }})
	require.NoError(t, err)
	t.Log("\n" + textOf(t, results))
	for _, c := range results.Cells {
		assert.Equal(t, results.Ranks[c.From]+results.Ranks[c.To], c.Class)
		if c.Status != NoAccess {
			requireMeasured(t, c)
		}
	}
}

func TestPayloadsAllDiffer(t *testing.T) {
	config := smallConfig(t, 3)
	config.Warmup = 1
	var mu sync.Mutex
	seeds := map[uint64]int{}
	config.hooks.launch = func(_ *endpoint, args *linkspeed.Args, _ *device.Launch) bool {
		mu.Lock()
		defer mu.Unlock()
		for _, lane := range args.Lanes[:args.LaneCount] {
			if args.Action != linkspeed.Meet && args.Action != linkspeed.Get && args.Action != linkspeed.Verify {
				seeds[lane.SentSeed]++
			}
		}
		return true
	}
	_, err := Run(t.Context(), config)
	require.NoError(t, err)
	assert.Len(t, seeds, 6*len(allMeasures)*(config.Warmup+config.Repeats))
}

// flipBit changes one bit of a rank's own memory, before its next launch.
func flipBit(s *endpoint, at device.Ptr) error {
	place, err := s.Device.WrapBuffer(cftdev.Ptr(at), cftdev.Uint8, 1)
	value := []byte{0}
	err = errors.Join(err, cftdev.Download(s.Stream, value, place))
	value[0] ^= 4
	return errors.Join(err, cftdev.Upload(s.Stream, place, value))
}

func TestNamesAWrongPayload(t *testing.T) {
	for name, test := range map[string]struct {
		// tamper sees rank 2's launches of an action, counted from 1, and may drop one.
		action linkspeed.Action
		nth    int32
		tamper func(*endpoint, *linkspeed.Args) (launch bool, err error)
		want   Wrong
	}{
		"the last byte of a put": {linkspeed.Verify, 2, func(s *endpoint, args *linkspeed.Args) (bool, error) {
			return true, flipBit(s, args.Lanes[0].Local+raggedPayload-1)
		}, Wrong{"put", 0, 2, 1, 1}},
		"the first byte of a put, both ways": {linkspeed.Verify, 7, func(s *endpoint, args *linkspeed.Args) (bool, error) {
			return true, flipBit(s, args.Lanes[0].Local)
		}, Wrong{"both-ways", 1, 2, 1, 1}},
		"one sender's share, all at once": {linkspeed.Verify, 9, func(s *endpoint, args *linkspeed.Args) (bool, error) {
			return true, flipBit(s, args.Lanes[1].Local+1000)
		}, Wrong{"all-at-once", 1, 2, 1, 1}},
		"a lost put, which leaves the last one's data": {linkspeed.Put, 2, func(*endpoint, *linkspeed.Args) (bool, error) {
			return false, nil
		}, Wrong{"put", 2, 0, 1, raggedPayload / 16}},
		"a get of a stale unit": {linkspeed.Fill, 4, func(_ *endpoint, args *linkspeed.Args) (bool, error) {
			args.Count--
			return true, nil
		}, Wrong{"get", 2, 1, 1, 1}},
		"a check that does not run": {linkspeed.Get, 1, func(*endpoint, *linkspeed.Args) (bool, error) {
			return false, nil
		}, Wrong{"get", 0, 2, 1, raggedPayload / 16}},
		"flags": {linkspeed.Pong, 1, func(_ *endpoint, args *linkspeed.Args) (bool, error) {
			args.Lanes[0].SentSeed++
			return true, nil
		}, Wrong{"latency", 2, 0, 1, map[bool]int64{true: gpuRoundTrips, false: cpuRoundTrips}[testdev.Shared(t).Info().GPU] + 1}},
	} {
		t.Run(name, func(t *testing.T) {
			config := smallConfig(t, 3)
			var seen atomic.Int32
			config.hooks.launch = func(s *endpoint, args *linkspeed.Args, _ *device.Launch) bool {
				if s.Index != 2 || args.Action != test.action || seen.Add(1) != test.nth {
					return true
				}
				launch, err := test.tamper(s, args)
				assert.NoError(t, err)
				return launch
			}
			results, err := Run(t.Context(), config)
			require.ErrorContains(t, err, fmt.Sprintf("%s: wrong data from rank %d to rank %d", test.want.Measure, test.want.From, test.want.To))
			assert.Equal(t, []Wrong{test.want}, results.Wrong)
			assert.Nil(t, *results.cell(pair{test.want.From, test.want.To}).figure(measure(test.want.Measure)))
			requireMeasured(t, *results.cell(pair{test.want.To, test.want.From}))
			assert.Regexp(t, `(?s)\n +\d [^\n]*WRONG.*Wrong payloads : 1 FAILED`, textOf(t, results))
		})
	}
}

func TestGoesOnWithoutPeerAccess(t *testing.T) {
	config := smallConfig(t, 4)
	config.JSONPath = filepath.Join(t.TempDir(), "links.json")
	config.hooks.refuse = func(p pair) error {
		if p == (pair{1, 2}) {
			return errors.New("=no way through")
		}
		return nil
	}
	results, err := Run(t.Context(), config)
	require.NoError(t, err)
	for _, c := range results.Cells {
		if c.pair().within([]int{1, 2}) {
			assert.Equal(t, Cell{From: c.From, To: c.To, Status: NoAccess, Reason: "=no way through"}, c)
		} else {
			requireMeasured(t, c)
		}
	}
	assert.Regexp(t, `(?s)\n +1 +\S+ +- +no-access +\S+\n.*ranks 1 and 2: =no way through.*5 measured, 1 no-access`, textOf(t, results))

	saved, err := os.ReadFile(config.JSONPath)
	require.NoError(t, err)
	assert.Equal(t, 2, strings.Count(string(saved), `"put_gbps": null`))
	table, err := os.ReadFile(strings.TrimSuffix(config.JSONPath, "json") + "csv")
	require.NoError(t, err)
	records, err := csv.NewReader(strings.NewReader(string(table))).ReadAll()
	require.NoError(t, err)
	assert.Equal(t, []string{"latency", "1", "2", "", "us", "false", "0", "no-access", "'=no way through"}, records[5][:9])

	config.hooks.refuse = func(pair) error { return errors.New("islands") }
	results, err = Run(t.Context(), config)
	require.ErrorContains(t, err, "no pair can use the "+results.Transport.Name+" transport: islands")
	assert.NotContains(t, textOf(t, results), "OK")
}

func TestGoesOnPastAPairThatStopsAnswering(t *testing.T) {
	config := smallConfig(t, 3)
	config.hooks.launch = func(s *endpoint, args *linkspeed.Args, _ *device.Launch) bool {
		switch everyone := args.LaneCount == 2; {
		case args.Action != linkspeed.Meet:
		case s.Index == 2 && everyone:
			args.Lanes[1].Offset += flagsBytes / 2 // Its flag misses rank 1.
		case s.Index == 1 && everyone:
			// Rank 0's flag is raised for it, so that only the wait for rank 2 can meet the short timeout.
			assert.NoError(t, flipBit(s, args.Lanes[0].Local+4))
			s.board.control.Store(uint64(device.Ticks(100 * time.Millisecond)))
		case s.Index == 1:
			s.board.control.Store(uint64(device.Ticks(config.Timeout)))
		}
		return true
	}
	results, err := Run(t.Context(), config)
	require.EqualError(t, err, "ranks 1 and 2 failed: all-at-once: rank 1 timed out waiting for rank 2")
	for _, c := range results.Cells {
		if !c.pair().within([]int{1, 2}) {
			requireMeasured(t, c)
			continue
		}
		assert.Equal(t, Failed, c.Status)
		assert.NotNil(t, c.Put)
		assert.Nil(t, c.AllAtOnce)
	}
	assert.Empty(t, results.Wrong)
	assert.Regexp(t, `\n +1 +\S+ +- +FAILED\n`, textOf(t, results))
}

func TestStopsAWaitingKernelWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	config := smallConfig(t, 2)
	config.Timeout, config.JSONPath = params.MaxTimeout, filepath.Join(t.TempDir(), "links.json")
	config.hooks.launch = func(s *endpoint, args *linkspeed.Args, _ *device.Launch) bool {
		if s.Index == 1 && args.Action == linkspeed.Meet {
			cancel()
			return false
		}
		return true
	}
	results, err := Run(ctx, config)
	require.ErrorIs(t, err, context.Canceled)
	assert.Equal(t, Unfinished, results.Cells[0].Status)
	assert.NotNil(t, results.Cells[0].Get)
	assert.Regexp(t, `\n +0 +- +\?\n`, textOf(t, results))
	assert.NoFileExists(t, config.JSONPath)
}

func TestFlagsOnlyWhatStaysSlow(t *testing.T) {
	config := smallConfig(t, 3)
	config.Repeats = 1
	config.hooks.class = func(pair) string { return "NV4" }
	tries := map[pair]int{}
	config.hooks.figure = func(m measure, p pair, _ float64) float64 {
		if m != put {
			return 100
		}
		if tries[p]++; p == (pair{0, 1}) || p == (pair{2, 1}) && tries[p] <= confirmations {
			return 10 * float64(tries[p])
		}
		return 100
	}
	results, err := Run(t.Context(), config)
	require.NoError(t, err)
	assert.Equal(t, []Outlier{{"put", 0, 1, "NV4", 30, 100}}, results.Outliers)
	assert.Equal(t, map[pair]int{{0, 1}: 3, {2, 1}: 3, {0, 2}: 1, {1, 0}: 1, {1, 2}: 1, {2, 0}: 1}, tries)
	text := textOf(t, results)
	assert.Regexp(t, `\n +0 +- +30.00\* +100.0\n`, text)
	assert.Contains(t, text, `put: rank 0 to rank 1 is slow: 30.00 GB/s, and the median of class "NV4" is 100.0`)
}

func TestKernelsPassTheCheckingModel(t *testing.T) {
	const ranks, twoWarps = 3, 64
	for seed := range uint64(3) {
		s := &run{Config: Config{Ranks: ranks, Devices: []string{"cpu"}, Transport: "auto", Bytes: raggedPayload, Repeats: 1, Timeout: time.Minute}}
		require.NoError(t, s.open(t.Context()))
		t.Cleanup(func() { require.NoError(t, s.close()) })
		model := cpurt.NewModel(ranks, uint32(s.network.islands[0].heap.Endpoints().Base), cpurt.ModelOptions{Seed: seed, Traces: true})
		for _, st := range s.endpoints {
			st.ctas, st.threads = 2*ranks, twoWarps
		}
		s.hooks.launch = func(st *endpoint, _ *linkspeed.Args, launch *device.Launch) bool {
			launch.Check = &cpurt.Check{Model: model, Rank: st.Index}
			return true
		}
		err := s.measureAll(t.Context())
		require.Nil(t, model.Violation())
		require.NoError(t, errors.Join(err, s.results.verdict()))
		assert.NotEmpty(t, model.Transfers(0))
	}
}

func TestRefusesBadConfigs(t *testing.T) {
	for want, config := range map[string]Config{
		"--ngpus: a pair takes":        {Ranks: 1},
		"--ngpus: 17 is above":         {Ranks: 17},
		"--bytes: 4080 is not":         {Bytes: 4080},
		"--bytes: 4100 is not":         {Bytes: 4100},
		"from 4K to 4G":                {Bytes: maxBytes + 16},
		"--iters: -1 is negative":      {Repeats: -1},
		"--warmup_iters: 1001":         {Warmup: 1001},
		"--timeout":                    {Timeout: -1},
		"--transport: unknown":         {Transport: "pigeon"},
		"fabric is not available":      {Transport: "fabric", Devices: []string{"cpu"}},
		"--device: auto cannot be":     {Devices: []string{"auto", "cpu"}},
		"--output_file":                {JSONPath: filepath.Join(t.TempDir(), "absent", "links.json")},
		"--device: the number of devi": {Devices: make([]string, 17)},
	} {
		results, err := Run(t.Context(), config)
		require.ErrorContains(t, err, want)
		assert.Nil(t, results)
	}
}

func TestReturnsThoughAKernelNeverEnds(t *testing.T) {
	config := Config{Ranks: 2, Devices: []string{"cpu"}, Bytes: minBytes}
	// The kernel reads this control word instead of its own, so it neither times out nor hears the abort.
	deaf := new(atomic.Uint64)
	deaf.Store(device.AbortBit - 1)
	var pin runtime.Pinner
	pin.Pin(deaf)
	ctx, cancel := context.WithCancel(t.Context())
	var waiting *endpoint
	config.hooks.closeLimit = 50 * time.Millisecond
	config.hooks.launch = func(s *endpoint, args *linkspeed.Args, _ *device.Launch) bool {
		if args.Action != linkspeed.Ping {
			return false
		}
		waiting, args.Watch.HostControl = s, device.Ptr(uintptr(unsafe.Pointer(deaf)))
		cancel()
		return true
	}
	var steps []string
	config.Progress = func(step string) { steps = append(steps, step) }
	results, err := Run(ctx, config)
	assert.ErrorContains(t, err, "closing the devices had not ended")
	assert.NotNil(t, results)
	assert.Contains(t, steps, "latency from rank 0 to rank 1")

	deaf.Store(device.AbortBit)
	require.NoError(t, waiting.Device.Close())
	pin.Unpin()
}
