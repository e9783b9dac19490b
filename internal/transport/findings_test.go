package transport_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// inOneProcessAndMany makes a choice both ways, each on a machine of its own.
func inOneProcessAndMany(t *testing.T, settings []string, ordinals []int, forced device.Transport, check func(*testing.T, transport.Choice)) {
	t.Run("local", func(t *testing.T) {
		pretend(t, settings...)
		_, choice := mustOpen(t, transport.NewOpener(), gpus(t, ordinals...), forced)
		check(t, choice)
	})
	t.Run("shared", func(t *testing.T) {
		pretend(t, settings...)
		choice, errs := newJob(t, ordinals).open(t, forced)
		require.NoError(t, errs[0])
		check(t, choice)
	})
}

func TestPretendFindingsOfTheSwitchsSums(t *testing.T) {
	three, eight := []int{2, 0, 1}, []int{0, 1, 2, 3, 4, 5, 6, 7}
	for name, c := range map[string]struct {
		sums   string
		gpus   []int
		forced device.Transport
		want   device.Mode
		wide   bool
		why    string
	}{
		"three wide":       {"", three, device.Mapped, mappedMulticast, true, `^\[\]$`},
		"eight wide":       {"", eight, device.Mapped, mappedMulticast, true, `^\[\]$`},
		"narrow float16":   {"float16", three, device.Mapped, mappedMulticast, false, "did not add them in float32"},
		"narrow bfloat16":  {"bfloat16", eight, device.Mapped, mappedMulticast, false, "did not add them in float32"},
		"two round once":   {"float16", []int{0, 1}, device.Mapped, mappedMulticast, true, `^\[\]$`},
		"wrong at any":     {"zero", three, device.Mapped, mapped, false, "sum of float16 by .* returned wrong data"},
		"never by pullRed": {"", []int{0, 1}, auto, fabricWithBoth, false, `^\[\]$`},
	} {
		t.Run(name, func(t *testing.T) {
			inOneProcessAndMany(t, set("FAKE_CUDA_SUMS="+c.sums), c.gpus, c.forced, func(t *testing.T, choice transport.Choice) {
				require.Equal(t, c.want, choice.Mode)
				require.Equal(t, c.wide, choice.WideSums)
				require.Regexp(t, c.why, fmt.Sprint(choice.Reasons()))
			})
		})
	}
}

func TestPretendFindingsOfASwitchThatFlushesSubnormals(t *testing.T) {
	for _, dtype := range []device.DType{device.Float16, device.BFloat16, device.Float32} {
		for _, want := range []device.Mode{mappedMulticast, fabricWithBoth} {
			t.Run(fmt.Sprint(dtype, " on ", want.Transport), func(t *testing.T) {
				inOneProcessAndMany(t, set("FAKE_CUDA_FLUSH="+dtype.String()), []int{0, 1, 2}, want.Transport, func(t *testing.T, choice transport.Choice) {
					require.Equal(t, want, choice.Mode)
					require.Equal(t, want == mappedMulticast, choice.WideSums)
					require.Equal(t, []string{fmt.Sprintf("multimem for sums of %v: the switch did not keep subnormals", dtype)}, choice.Reasons())
				})
			})
		}
	}
}

func TestPretendFindingsDecideBetweenFabricAndMapped(t *testing.T) {
	for name, c := range map[string]struct {
		fabric, mapped time.Duration
		also           string
		forced         device.Transport
		want           device.Mode
	}{
		"faster":             {fabric: 1000, mapped: 2000, want: fabricWithBoth},
		"within 0.2 us":      {fabric: 2199, mapped: 2000, want: fabricWithBoth},
		"within 5%":          {fabric: 10499, mapped: 10000, want: fabricWithBoth},
		"slower":             {fabric: 2200, mapped: 2000, want: mappedMulticast},
		"slower, but forced": {fabric: 9000, mapped: 2000, forced: device.Fabric, want: fabricWithBoth},
		"mapped loses data":  {fabric: 9000, mapped: 2000, also: "FAKE_CUDA_LOSE=mapped 0 2", want: fabricWithBoth},
		"no peer access":     {fabric: 9000, also: "FAKE_CUDA_ISOLATED=2", want: fabricWithBoth},
	} {
		settings := set(fmt.Sprint("FAKE_CUDA_TRIP_fabric=", int(c.fabric)), fmt.Sprint("FAKE_CUDA_TRIP_mapped=", int(c.mapped)))
		if c.also != "" {
			settings = append(settings, c.also)
		}
		t.Run(name, func(t *testing.T) {
			inOneProcessAndMany(t, settings, []int{0, 1, 2}, c.forced, func(t *testing.T, choice transport.Choice) {
				require.Equal(t, c.want, choice.Mode, "%v", choice.Skipped)
				require.Equal(t, transport.Findings{
					Sums: links.Sums{WideSums: c.want == mappedMulticast}, Times: transport.Times{Fabric: c.fabric, Mapped: c.mapped},
				}, choice.Findings)
				if c.want == mappedMulticast {
					require.Equal(t, []string{"fabric: it is slower: a round trip of 2 KiB took 2.2µs on fabric and 2µs on mapped"}, choice.Reasons())
				}
			})
		})
	}
}

func TestPretendFindingsAreKeptOnDisk(t *testing.T) {
	pretend(t, "FAKE_CUDA_TRIP_fabric=5000", "FAKE_CUDA_FLUSH=float32")
	_, first := mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), auto)
	require.Equal(t, mappedMulticast, first.Mode)
	t.Setenv("FAKE_CUDA_TRIP_fabric", "1000")
	_, second := mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), auto)
	require.Equal(t, first, second)
	t.Setenv("FAKE_CUDA_FLUSH", "")
	_, forced := mustOpen(t, transport.NewOpener(), gpus(t, 0, 1), device.Fabric)
	require.True(t, forced.Flushed.Has(device.Float32))
}

func TestPretendFindingsComeFromAHelperForALibrary(t *testing.T) {
	binary, err := os.Executable()
	require.NoError(t, err)
	folder := t.TempDir()
	script := func(name, text string) string {
		path := filepath.Join(folder, name)
		require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+text+"\n"), 0o700))
		return path
	}
	// This binary answers as the weft command does, from the same init.
	good := script("weft", "exec "+binary)
	const nowhere, none = "PATH=/missing", `^\[\]$`
	for name, m := range map[string]machine{
		"on PATH":       {settings: set("PATH=" + folder), want: fabricWithBoth, why: none},
		"named":         {settings: set(nowhere, "WEFT_HELPER="+good), want: fabricWithBoth, why: none},
		"absent":        {settings: set(nowhere), want: mappedMulticast, why: "no helper was found.*WEFT_HELPER"},
		"misnamed":      {settings: set("PATH="+folder, "WEFT_HELPER=/missing/weft"), forced: device.Fabric, why: "/missing/weft"},
		"a broken link": {settings: set("PATH="+folder, "FAKE_CUDA_LOSE=fabric 1 2"), want: mappedMulticast, why: "data was lost"},
		"not weft":      {settings: set("WEFT_HELPER=" + script("other", "exit 0")), want: mappedMulticast, why: "other, ended without a verdict"},
		"an older weft": {
			settings: set("WEFT_HELPER=" + script("old", `echo '{"Passed":true}' >&4`)), want: mappedMulticast, why: "old is of another version",
		},
	} {
		t.Run(name, func(t *testing.T) {
			defer transport.PretendEmbedded()()
			m.check(t)
		})
	}
}
