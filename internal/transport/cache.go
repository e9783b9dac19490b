package transport

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/weft-gpu/weft/cftdev/include"
	"github.com/weft-gpu/weft/internal/compile/kernelcache"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/internal/transport/links"
)

// passFormat must change when the check does, so that cached passes expire.
const passFormat = "weft fabric pass 3"

// processChecks lasts as long as the process, because the loaded driver does.
var processChecks = newCheckCache()

// checkCache remembers which modes work on which GPUs.
type checkCache struct {
	turn chan struct{} // one check runs at a time

	mu    sync.Mutex
	known map[string]verdict
}

// verdict is the result of a check.
type verdict struct {
	Findings
	err error
}

func newCheckCache() *checkCache {
	return &checkCache{turn: make(chan struct{}, 1), known: map[string]verdict{}}
}

// Settle records the result of a link check that the caller has just made on the ranks' GPUs. Open then uses it,
// and neither checks again nor trusts a cached pass. It also deletes a cached pass of fabric that the result contradicts.
func Settle(devices []*device.Device, mode device.Mode, found Findings, result error) {
	gpus, r := requestFor(devices, mode)
	if mode.Transport == device.Fabric {
		if pass, kept := passNote(r, gpus[0].Info()); kept {
			if old, _ := readPass(pass); result != nil || old.Sums != found.Sums || old.FabricIsSlower() != found.FabricIsSlower() {
				pass.Remove()
			}
		}
	}
	processChecks.remember(r, verdict{found, result})
}

// requestFor returns the ranks' distinct GPUs, sorted by ID, and the request that checks them.
func requestFor(devices []*device.Device, mode device.Mode) (gpus []*device.Device, r request) {
	gpus = slices.CompactFunc(slices.SortedFunc(slices.Values(devices), func(a, b *device.Device) int {
		return strings.Compare(a.Info().ID, b.Info().ID)
	}), (*device.Device).Same)
	r.Mode = mode
	for _, d := range gpus {
		r.GPUs = append(r.GPUs, d.Info().ID)
	}
	return gpus, r
}

// check returns nil if data crosses every link between the ranks' GPUs in a mode that they claim.
func (c *checkCache) check(ctx context.Context, devices []*device.Device, mode device.Mode) (Findings, error) {
	gpus, r := requestFor(devices, mode)
	if len(gpus) == 1 && mode.Transport == device.Mapped {
		return Findings{}, nil
	}
	if mode.Transport == device.Fabric {
		return c.probe(ctx, r, gpus[0].Info())
	}
	return c.once(ctx, r, func() (v verdict, lasting bool) {
		v.Sums, v.err = links.Trace(ctx, gpus, mode, func(string) {})
		return v, errors.Is(v.err, links.ErrBroken)
	})
}

// probe has a child process try fabric. Every failure is kept, or each Open would wait for another child.
func (c *checkCache) probe(ctx context.Context, r request, info device.Info) (Findings, error) {
	return c.once(ctx, r, func() (v verdict, lasting bool) {
		v.Findings, v.err = checkFabric(ctx, r, info)
		return v, ctx.Err() == nil
	})
}

// once returns the remembered result of a request, or else calls try. It remembers a pass or a lasting failure.
func (c *checkCache) once(ctx context.Context, r request, try func() (v verdict, lasting bool)) (Findings, error) {
	if v, known := c.lookup(r); known {
		return v.Findings, v.err
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return Findings{}, ctx.Err()
	}
	if v, known := c.lookup(r); known {
		return v.Findings, v.err
	}

	v, lasting := try()
	if v.err == nil || lasting {
		c.remember(r, v)
	}
	return v.Findings, v.err
}

func (c *checkCache) lookup(r request) (v verdict, known bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	v, known = c.known[fmt.Sprint(r)]
	return v, known
}

func (c *checkCache) remember(r request, v verdict) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known[fmt.Sprint(r)] = v
}

// checkFabric asks a child process, unless one has passed the same check since the machine started.
func checkFabric(ctx context.Context, r request, info device.Info) (Findings, error) {
	pass, keep := passNote(r, info)
	if keep {
		if found, passed := readPass(pass); passed {
			return found, nil
		}
	}
	command, err := childCommand()
	if err != nil {
		return Findings{}, fmt.Errorf("cannot start the probe process: %w", err)
	}
	found, err := askChild(ctx, command, r)
	if keep && err == nil {
		text, _ := json.Marshal(found) // It cannot fail.
		pass.Save(text)
	}
	return found, err
}

func readPass(pass kernelcache.Note) (found Findings, passed bool) {
	text, saved := pass.Read()
	passed = saved && json.Unmarshal(text, &found) == nil
	return found, passed
}

// passNote returns the cache entry that records a pass, or false if it cannot be tied to this boot.
func passNote(r request, info device.Info) (kernelcache.Note, bool) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return kernelcache.Note{}, false
	}
	build, _ := os.ReadFile("/proc/driver/nvidia/version") // If it is hidden, the CUDA version alone identifies the driver.
	facts := fmt.Sprintf("%s %q %q %q %q", passFormat, fmt.Sprint(r), info.Driver, build, boot)
	kernel := links.Source()
	source := kernelcache.Source{Name: kernel.Name, Text: kernel.Text, Headers: append([]fs.FS{include.FS}, kernel.Headers...)}
	note, err := kernelcache.NewNote(facts, kernelcache.FabricTarget(info.Arch), source)
	return note, err == nil
}
