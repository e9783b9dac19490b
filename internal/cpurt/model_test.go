package cpurt_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/weft-gpu/weft/internal/cpurt"
	"github.com/weft-gpu/weft/internal/testutil/specimens"
)

const (
	checkedThreads = 2 * warpThreads
	unitBytes      = 16
)

// mistake is an annotation of a specimen.
type mistake struct {
	kernel, file, rule string
	number             uint64
	line               int
}

func annotatedMistakes(t *testing.T) (mistakes []mistake) {
	t.Helper()
	opening, annotation := regexp.MustCompile(`^inline void (\w+)`), regexp.MustCompile(`(\d+): ([a-z-]+)`)
	for _, file := range []string{"orderings.cuh", "preconditions.cuh"} {
		source, err := specimens.Source.ReadFile("source/" + file)
		require.NoError(t, err)
		var kernel string
		for i, line := range strings.Split(string(source), "\n") {
			if match := opening.FindStringSubmatch(line); match != nil {
				kernel = match[1]
			}
			_, comment, _ := strings.Cut(line, "//")
			for _, match := range annotation.FindAllStringSubmatch(comment, -1) {
				number, err := strconv.ParseUint(match[1], 10, 64)
				require.NoError(t, err)
				mistakes = append(mistakes, mistake{kernel, file, match[2], number, i + 1})
			}
		}
	}
	return mistakes
}

// checkPair runs a specimen on two ranks, and returns what the model found.
func checkPair(t *testing.T, kernel string, mistake, seed uint64) *cpurt.Violation {
	t.Helper()
	rigs := []*rig{newRig(t), newRig(t)}
	endpoints, err := cpurt.ReserveEndpoints(len(rigs))
	require.NoError(t, err)
	defer endpoints.Release()
	for rank, r := range rigs {
		endpoints.Bind(rank, 0, r.remote)
	}
	model := cpurt.NewModel(len(rigs), endpoints.First(), cpurt.ModelOptions{Seed: seed})
	var ranks errgroup.Group
	for rank, r := range rigs {
		args := specimens.Args{
			Watch: address(r.watch), Out: address(rigs[0].out), Endpoint: uint64(endpoints.First()), N: mistake,
			Rank: uint64(rank), Home: address(r.remote), Strangers: uint64(r.endpoints.Multicast()),
		}
		check := &cpurt.Check{Model: model, Rank: rank}
		ranks.Go(func() error { return check.Run(specimens.Kernel(kernel), 1, checkedThreads, memoryBytes, args.Bytes()) })
	}
	require.NoError(t, ranks.Wait())
	for _, r := range rigs {
		require.Zero(t, r.errorWord())
	}
	return model.Violation()
}

func TestTheModelRejectsEachMistakeAtItsLine(t *testing.T) {
	for _, m := range annotatedMistakes(t) {
		t.Run(fmt.Sprintf("%s/%d", m.kernel, m.number), func(t *testing.T) {
			for seed := range uint64(3) {
				found := checkPair(t, m.kernel, m.number, seed)
				require.NotNil(t, found, "seed %d", seed)
				require.Equal(t, []any{m.rule, m.file, m.line}, []any{found.Rule, found.At.File, found.At.Line}, "seed %d: %+v", seed, found)
			}
		})
	}
}

func TestTheModelPassesEachRightTwin(t *testing.T) {
	for _, m := range slices.CompactFunc(annotatedMistakes(t), func(a, b mistake) bool { return a.kernel == b.kernel }) {
		t.Run(m.kernel, func(t *testing.T) {
			for seed := range uint64(10) {
				require.Nil(t, checkPair(t, m.kernel, 0, seed), "seed %d", seed)
			}
		})
	}
}

func TestEveryRuleHasAWrongKernel(t *testing.T) {
	mistakes := annotatedMistakes(t)
	rules := regexp.MustCompile(`Rule k\w+ = "(.*)"`).FindAllStringSubmatch(readFile(t, "rules.h"), -1)
	require.NotEmpty(t, rules)
	for _, match := range rules {
		rule := match[1]
		require.Contains(t, readFile(t, "../../docs/model.md"), "`"+rule+"`")
		if rule != "too-large" { // That is the model's limit, and no mistake.
			require.True(t, slices.ContainsFunc(mistakes, func(m mistake) bool { return m.rule == rule }), rule)
		}
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func TestAConflictNamesBothParties(t *testing.T) {
	found := checkPair(t, "storeThenGet", 1, 0)
	require.NotNil(t, found)
	require.Equal(t, cpurt.Actor{Rank: 1, File: "orderings.cuh", Line: found.At.Line}, found.At)
	require.Equal(t, cpurt.Actor{Rank: 0, File: "orderings.cuh", Line: found.At.Line - 4}, found.Other)
	require.Contains(t, found.Detail, "fence<kGeneric, kFabric, kRelease>")
}

// checkAlone runs a specimen on one rank, which must break no rule.
func checkAlone(t *testing.T, kernel string, options cpurt.ModelOptions) *rig {
	t.Helper()
	r := newRig(t)
	args := specimens.Args{Watch: address(r.watch), Out: address(r.out), Endpoint: uint64(r.endpoints.First())}
	check := &cpurt.Check{Model: cpurt.NewModel(1, r.endpoints.First(), options)}
	require.NoError(t, check.Run(specimens.Kernel(kernel), 1, checkedThreads, memoryBytes, args.Bytes()))
	require.Nil(t, check.Model.Violation())
	return r
}

func TestTheSeedDecidesTheOrderOfThreads(t *testing.T) {
	turns := func(seed uint64) []byte {
		return checkAlone(t, "takeTurns", cpurt.ModelOptions{Seed: seed}).out[:4*checkedThreads]
	}
	first := turns(1)
	require.Equal(t, first, turns(1))
	require.NotEqual(t, first, turns(2))
}

func TestAFailedPutLandsNoneSomeOrAllOfItsUnits(t *testing.T) {
	var none, some, all bool
	for seed := range uint64(20) {
		r := checkAlone(t, "putOnce", cpurt.ModelOptions{Seed: seed, FaultRate: 1})
		require.NotZero(t, r.out[0], "the report")
		landed := 0
		for unit := range checkedThreads {
			if word := binary.NativeEndian.Uint32(r.remote[unit*unitBytes:]); word != 0 {
				require.EqualValues(t, unit+1, word)
				landed++
			}
		}
		none, some, all = none || landed == 0, some || landed%checkedThreads != 0, all || landed == checkedThreads
	}
	require.Equal(t, []bool{true, true, true}, []bool{none, some, all})
}

func TestTheModelRefusesWhatItCannotFollow(t *testing.T) {
	check := &cpurt.Check{Model: cpurt.NewModel(1, 0, cpurt.ModelOptions{})}
	require.ErrorContains(t, check.Run(specimens.Kernel("takeTurns"), 17, 1024, 0, nil), "up to 16384 threads")

	const bytes = 65 << 20
	args := specimens.Args{Out: address(mapMemory(t, bytes)), N: bytes}
	require.NoError(t, check.Run(specimens.Kernel("roam"), 1, 1, 0, args.Bytes()))
	require.NotNil(t, check.Model.Violation())
	require.Equal(t, "too-large", check.Model.Violation().Rule)
}
