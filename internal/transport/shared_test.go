package transport_test

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/job/peers"
	"github.com/weft-gpu/weft/internal/testutil/fakecuda"
	"github.com/weft-gpu/weft/internal/testutil/peerstest"
	"github.com/weft-gpu/weft/internal/transport"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// job is ranks as separate processes have them, each with a Device of its own.
type job struct {
	devices []*device.Device
	groups  []*peerstest.Group
}

// newJob puts a rank on each GPU, or on cpu for -1, and on each host. Without hosts, all are on one.
func newJob(t *testing.T, ordinals []int, hosts ...int) (j job) {
	t.Helper()
	for _, ordinal := range ordinals {
		name := fmt.Sprintf("cuda:%d", ordinal)
		if ordinal < 0 {
			name = "cpu"
		}
		d, err := device.Open(name)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, d.Close()) })
		j.devices = append(j.devices, d)
	}
	if hosts == nil {
		hosts = make([]int, len(ordinals))
	}
	j.groups = peerstest.OnHosts(t, hosts...)
	return j
}

// open checks that all ranks make the same choice, and that their heaps are fresh.
func (j job) open(t *testing.T, forced device.Transport) (transport.Choice, []error) {
	t.Helper()
	open, choices := transport.NewSharedOpener(), make([]transport.Choice, len(j.devices))
	heaps, errs := peerstest.Each(len(j.devices), func(rank int) (heap *device.Heap, err error) {
		heap, choices[rank], err = open(t.Context(), j.devices[rank], forced, j.groups[rank])
		return heap, err
	})
	for rank, choice := range choices {
		require.Equal(t, choices[0], choice, "rank %d", rank)
		require.Equal(t, errs[0] == nil, errs[rank] == nil, "%v", errs)
	}
	if errs[0] != nil {
		return choices[0], errs
	}
	buffers, errs := peerstest.Each(len(heaps), func(rank int) (device.Buffer, error) {
		return heaps[rank].AllocShared(t.Context(), device.Uint8, 5*mebibyte)
	})
	require.NoError(t, errors.Join(errs...))
	for rank, heap := range heaps {
		number, offset, _ := heap.Locate(buffers[rank], rank)
		require.Equal(t, []int64{1, 0}, []int64{int64(number), offset})
		require.Equal(t, choices[0].Mode, heap.Endpoints().Mode)
		require.Equal(t, heaps[0].Endpoints().Shift, heap.Endpoints().Shift)
		require.NoError(t, heap.Close())
	}
	return choices[0], errs
}

func TestSharedCPURanksNeedOneHost(t *testing.T) {
	choice, errs := newJob(t, []int{-1, -1}).open(t, auto)
	require.NoError(t, errs[0])
	require.Equal(t, device.CPU, choice.Mode.Transport)

	apart := newJob(t, []int{-1, -1, -1}, 5, 5, 6)
	_, errs = apart.open(t, auto)
	for _, err := range errs {
		require.ErrorIs(t, err, device.ErrUnavailable)
		require.ErrorContains(t, err, "ranks 0 and 2 are on different hosts")
	}
	require.Equal(t, domains{lowest: []int{0, 0, 2}}, apart.domains(t))
}

func TestSharedLinkCheckTakesExchangesLinearInTheRanks(t *testing.T) {
	exchanges := func(ranks int) int {
		j := newJob(t, slices.Repeat([]int{-1}, ranks))
		_, errs := peerstest.Each(ranks, func(rank int) (links.Sums, error) {
			mode := device.Mode{Transport: device.CPU, Multicast: true, Counted: true}
			return links.CheckShared(t.Context(), j.devices[rank], mode, j.groups[rank])
		})
		require.NoError(t, errors.Join(errs...))
		return j.groups[0].Exchanges()
	}
	two := exchanges(2)
	require.Equal(t, 3*(exchanges(3)-two), exchanges(5)-two)
}

func TestPretendSharedChoice(t *testing.T) {
	three := []int{0, 1, 2}
	hopper := []string{"FAKE_CUDA_MAJOR=9", "FAKE_CUDA_IMEX=0", "FAKE_CUDA_ATTRIBUTE_132=0"}
	for name, c := range map[string]struct {
		settings    []string
		fault       fakecuda.Fault
		gpus, hosts []int
		forced      device.Transport
		want        device.Mode // zero for a refusal
		why         string
	}{
		"everything works":        {gpus: []int{3, 1, 0, 2}, want: fabricWithBoth, why: `^\[\]$`},
		"fabric across hosts":     {gpus: three, hosts: []int{0, 1, 0}, want: fabricWithBoth},
		"mapped on one host":      {settings: []string{"FAKE_CUDA_IMEX=0"}, gpus: three, forced: device.Mapped, want: mappedMulticast},
		"mapped across hosts":     {gpus: three, hosts: []int{0, 1, 1}, forced: device.Mapped, want: mappedMulticast},
		"eight ranks on one H100": {settings: hopper, gpus: make([]int, 8), want: mapped, why: "sm_90.*ranks 0 and 1 share"},
		"some ranks share a GPU":  {gpus: []int{0, 1, 0}, want: fabricCounted, why: "ranks 0 and 2 share"},
		"a lone rank":             {gpus: []int{1}, want: fabricCounted},
		"no access to its own":    {settings: []string{"FAKE_CUDA_ATTRIBUTE_156=1"}, gpus: three, hosts: three, want: fabricWithBoth},
		"one GPU cannot count":    {settings: []string{"FAKE_CUDA_ATTRIBUTE_155=3"}, gpus: three, want: fabricMulticast, why: "rank 2: cuda:2"},
		"one rank has no channel": {
			settings: []string{"FAKE_CUDA_IMEX=3"}, gpus: three, want: mappedMulticast, why: `fabric: rank 2: .*error 800`,
		},
		"hosts without a channel": {settings: hopper, gpus: three, hosts: []int{0, 0, 1}, why: "mapped: rank 0: .*IMEX"},
		"hosts in two domains": {
			settings: []string{"FAKE_CUDA_DOMAIN=4"}, gpus: three, hosts: []int{0, 0, 1}, why: "mapped: rank 0: .*memory of rank 2",
		},
		"two cliques": {
			settings: []string{"FAKE_CUDA_CLIQUE_3=4"}, gpus: three, want: fabricCounted,
			why: "rank 0 is in multicast endpoint clique 76 and that of rank 2 in clique 77",
		},
		"no peer access":  {settings: []string{"FAKE_CUDA_ISOLATED=2"}, gpus: three, forced: device.Mapped, want: inHost, why: "no peer access to cuda:2"},
		"one GPU on PCIe": {settings: append([]string{"FAKE_CUDA_PCIE=4"}, hopper...), gpus: three, want: mappedPCIe},
		"lost writes": {
			settings: []string{"FAKE_CUDA_LOSE=writes 2 1"}, gpus: three, forced: device.Mapped, want: inHost,
			why: `mapped: rank 1: broken link: data was lost: a write from rank 2 \(.*\) to rank 1 `,
		},
		"lost reads": {
			settings: []string{"FAKE_CUDA_LOSE=reads 0 2"}, gpus: three, forced: device.Mapped, want: inHost, why: `a read by rank 0 .* from rank 2 `,
		},
		"lost multicast": {
			settings: []string{"FAKE_CUDA_LOSE=multicast 1 0"}, gpus: three, forced: device.Mapped, want: mapped,
			why: `a multicast write from rank 1 .* to rank 0 `,
		},
		"counts lost between hosts": {
			settings: []string{"FAKE_CUDA_LOSE=counts 0 1"}, gpus: []int{0, 1}, hosts: []int{0, 1}, want: fabricMulticast,
			why: "the counter is 16, not 32: a counted write from rank 0 ",
		},
		"fabric kills its process": {
			settings: []string{"FAKE_CUDA_KERNEL=fabric crashes"}, gpus: three, hosts: []int{0, 1, 1}, want: mappedMulticast,
			why: "the probe process crashed",
		},
		"one rank cannot bind multicast": {
			fault: fakecuda.Fault{Call: "cuMulticastBindMem", Status: illegalState, GPUs: 1 << 2}, gpus: three, forced: device.Mapped,
			settings: []string{"WEFT_SETUP_TIMEOUT=2s"}, want: mapped, why: "rank 2: .*cuMulticastBindMem.*also when retried",
		},
		"one rank stalls for a moment": {
			fault: fakecuda.Fault{Call: "cuLogicalEndpointImport", Status: systemNotReady, GPUs: 1 << 2, Times: 2}, gpus: three,
			want: fabricWithBoth,
		},
		"one rank cannot join an endpoint": {
			fault: fakecuda.Fault{Call: "cuLogicalEndpointAddDevice", Status: unknownError, GPUs: 1 << 2}, gpus: three, hosts: three,
			want: fabricCounted, why: "rank 2: the multicast endpoint: .*cuLogicalEndpointAddDevice",
		},
		"forced fabric is not replaced": {
			fault: fakecuda.Fault{Call: "cuLogicalEndpointImport", Status: unknownError, GPUs: 1 << 2}, gpus: three, forced: device.Fabric,
			why: "fabric: rank 2: .*cuLogicalEndpointImport",
		},
	} {
		t.Run(name, func(t *testing.T) {
			pretend(t, c.settings...)
			j := newJob(t, c.gpus, c.hosts...)
			if c.fault.Status != 0 {
				fakecuda.Inject(t, c.fault)
			}
			choice, errs := j.open(t, c.forced)
			require.Equal(t, c.want, choice.Mode, "%v %v", choice.Skipped, errs[0])
			require.Regexp(t, c.why, fmt.Sprint(choice.Skipped))
			for _, err := range errs {
				require.Equal(t, c.want == device.Mode{}, errors.Is(err, device.ErrUnavailable))
			}
		})
	}
}

func TestPretendSharedDeathIsNoReasonToTryAnotherMode(t *testing.T) {
	// After the first stage a rank has still to join the multicast team, which the others must not wait for.
	for forced, ending := range map[device.Transport]string{device.Mapped: "rehearsal, stage 1", auto: "endpoints, stage 1"} {
		t.Run(forced.String(), func(t *testing.T) {
			pretend(t)
			j := newJob(t, []int{0, 1, 2})
			var last string
			j.groups[0].Tamper = func(topic string, own peers.Message) peers.Message {
				last = topic
				return own
			}
			j.groups[2].Tamper = func(topic string, own peers.Message) peers.Message {
				if strings.HasSuffix(topic, ending) {
					j.groups[2].Lose(errors.New("killed"))
				}
				return own
			}
			_, errs := j.open(t, forced)
			for _, err := range errs {
				absent, ok := errors.AsType[*peers.AbsentError](err)
				require.True(t, ok, "%v", err)
				require.Equal(t, []int{2}, absent.Ranks)
				require.NotErrorIs(t, err, device.ErrUnavailable)
			}
			require.True(t, strings.HasSuffix(last, ending), last)
		})
	}
}

func TestPretendSharedFailureOfEachCallOnOneRank(t *testing.T) {
	failed := map[string]bool{}
	for _, c := range []struct {
		mode  device.Mode
		hosts []int
	}{{mappedMulticast, nil}, {mappedMulticast, []int{0, 1}}, {fabricWithBoth, nil}} {
		for culprit := range 2 {
			t.Run(fmt.Sprint(c.mode, c.hosts, culprit), func(t *testing.T) {
				pretend(t)
				j := newJob(t, []int{0, 1}, c.hosts...)
				attempt := func() []error {
					heaps, errs := peerstest.Each(2, func(rank int) (*device.Heap, error) {
						return device.NewSharedHeap(t.Context(), j.devices[rank], c.mode, j.groups[rank])
					})
					t.Setenv("FAKE_CUDA_FAIL", "")
					if errs[0] == nil && errs[1] == nil {
						require.NoError(t, errors.Join(heaps[0].Close(), heaps[1].Close()))
					}
					return errs
				}
				require.NoError(t, errors.Join(attempt()...))
				before := fakecuda.Resources(t)
				for turn := 0; ; turn++ {
					stop := fakecuda.Inject(t, fakecuda.Fault{Status: unknownError, GPUs: 1 << culprit, After: turn, Times: 1})
					errs := attempt()
					call := stop()
					require.Equal(t, before, fakecuda.Resources(t), "%s leaked", call)
					if errs[0] == nil {
						// The calls that remain undo the rehearsal, and Close reports those.
						require.NoError(t, errs[1])
						require.ErrorContains(t, j.devices[culprit].Close(), call)
						return
					}
					failed[call] = true
					for _, err := range errs {
						require.Regexp(t, fmt.Sprintf("^rank %d: .*error 999", culprit), err, call)
					}
				}
			})
		}
	}
	if fakecuda.Active() {
		require.Subset(t, slices.Collect(maps.Keys(failed)), []string{
			"cuMemExportToShareableHandle", "cuMemImportFromShareableHandle", "cuMulticastCreate", "cuMulticastAddDevice",
			"cuMulticastBindMem", "cuLogicalEndpointExport", "cuLogicalEndpointImport", "cuLogicalEndpointBindMem",
		})
	}
}

type domains struct {
	lowest  []int
	warning string
}

func (j job) domains(t *testing.T) domains {
	t.Helper()
	found, errs := peerstest.Each(len(j.devices), func(rank int) (d domains, err error) {
		d.lowest, d.warning, err = transport.Domains(t.Context(), j.devices[rank], j.groups[rank])
		return d, err
	})
	require.NoError(t, errors.Join(errs...))
	for _, theirs := range found {
		require.Equal(t, found[0], theirs)
	}
	return found[0]
}

func TestPretendSharedDomains(t *testing.T) {
	for setting, want := range map[string]domains{
		"FAKE_CUDA_DOMAIN=0":        {[]int{0, 0, 0, 0, 0, 0}, "^$"},
		"FAKE_CUDA_DOMAIN=0x3a":     {[]int{0, 1, 0, 1, 1, 1}, "in 2 NVLink domains.* rank 0 could not map the memory of rank 1 .*WithDomainSize"},
		"FAKE_CUDA_IMEX=0":          {[]int{0, 1, 0, 1, 4, 4}, `in 3 NVLink domains.* rank 0 could not offer .*error 800.*nvidia-imex`},
		"FAKE_CUDA_IMEX=0x37":       {[]int{0, 1, 0, 1, 0, 0}, "in 2 NVLink domains.* rank 3 could not offer"},
		"FAKE_CUDA_ATTRIBUTE_128=0": {[]int{0, 1, 0, 1, 4, 4}, "^$"},
		// The fabric manager stalls for a moment.
		"FAKE_CUDA_FAIL=cuMemImportFromShareableHandle 802 0 0 2": {[]int{0, 0, 0, 0, 0, 0}, "^$"},
	} {
		t.Run(setting, func(t *testing.T) {
			pretend(t, setting)
			got := newJob(t, []int{0, 1, 2, 3, 4, 5}, 7, 8, 7, 8, 9, 9).domains(t)
			require.Equal(t, want.lowest, got.lowest)
			require.Regexp(t, want.warning, got.warning)
		})
	}
}

// hidePeers makes each rank say that it sees only its own GPU.
func (j job) hidePeers() job {
	for rank, group := range j.groups {
		group.Tamper = func(_ string, own peers.Message) peers.Message {
			own.Data = regexp.MustCompile(`"Visible":\[.*?\]`).ReplaceAll(own.Data, fmt.Appendf(nil, `"Visible":[%q]`, j.devices[rank].Info().ID))
			return own
		}
	}
	return j
}

func TestPretendSharedRanksThatSeeOneGPUEachProbeTheirOwn(t *testing.T) {
	for lost, want := range map[string]string{"1 1": `fabric: rank 1: .*from cuda:1 .* to cuda:1 `, "0 1": `fabric: rank 1: .*from rank 0 `} {
		t.Run(lost, func(t *testing.T) {
			pretend(t, "FAKE_CUDA_LOSE=fabric "+lost)
			choice, _ := newJob(t, []int{0, 1}).hidePeers().open(t, auto)
			require.Equal(t, mappedMulticast, choice.Mode)
			require.Regexp(t, want, fmt.Sprint(choice.Skipped))
			require.Empty(t, choice.Warnings)
		})
	}
}

func TestPretendSharedRanksThatSlurmConfinesAreToldWhatToChange(t *testing.T) {
	pretend(t, "FAKE_CUDA_MAJOR=9", "FAKE_CUDA_CONFINED=1")
	choice, errs := newJob(t, []int{0, 1}).hidePeers().open(t, auto)
	require.Regexp(t, "rank 0 cannot see the GPU of rank 1.*--gpus-per-node", fmt.Sprint(errs[0], choice.Warnings))
	require.Regexp(t, "mapped: rank 0: .*error 101", fmt.Sprint(choice.Skipped))

	choice, errs = newJob(t, []int{0, 1}).open(t, auto)
	require.NotContains(t, fmt.Sprint(errs[0], choice.Warnings), "srun", "these ranks see each other")
}
