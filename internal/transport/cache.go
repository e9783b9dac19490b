package transport

import (
	"context"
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
const passFormat = "weft fabric pass 1"

// processChecks lasts as long as the process, because the loaded driver does.
var processChecks = newCheckCache()

// checkCache remembers which modes work on which GPUs.
type checkCache struct {
	turn chan struct{} // one check runs at a time

	mu    sync.Mutex
	known map[string]error
}

func newCheckCache() *checkCache {
	return &checkCache{turn: make(chan struct{}, 1), known: map[string]error{}}
}

// Settle records the result of a link check that the caller has just made on the ranks' GPUs. Open then uses it,
// and neither checks again nor trusts a cached pass. A failure of fabric also deletes the cached pass.
func Settle(devices []*device.Device, mode device.Mode, result error) {
	gpus, r := requestFor(devices, mode)
	if result != nil && mode.Transport == device.Fabric {
		if pass, kept := passNote(r, gpus[0].Info()); kept {
			pass.Remove()
		}
	}
	processChecks.mu.Lock()
	defer processChecks.mu.Unlock()
	processChecks.known[fmt.Sprint(r)] = result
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
func (c *checkCache) check(ctx context.Context, devices []*device.Device, mode device.Mode) error {
	gpus, r := requestFor(devices, mode)
	if len(gpus) == 1 && mode.Transport == device.Mapped {
		return nil
	}
	if mode.Transport == device.Fabric {
		return c.probe(ctx, r, gpus[0].Info())
	}
	return c.once(ctx, r, func() (lasting bool, err error) {
		err = links.Check(ctx, gpus, mode)
		return errors.Is(err, links.ErrBroken), err
	})
}

// probe has a child process try fabric. Every failure is kept, or each Open would wait for another child.
func (c *checkCache) probe(ctx context.Context, r request, info device.Info) error {
	return c.once(ctx, r, func() (lasting bool, err error) {
		err = checkFabric(ctx, r, info)
		return ctx.Err() == nil, err
	})
}

// once returns the remembered result of a request, or else calls try. It remembers a pass or a lasting failure.
func (c *checkCache) once(ctx context.Context, r request, try func() (lasting bool, err error)) error {
	key := fmt.Sprint(r)
	if known, err := c.lookup(key); known {
		return err
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if known, err := c.lookup(key); known {
		return err
	}

	lasting, err := try()
	if err == nil || lasting {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.known[key] = err
	}
	return err
}

func (c *checkCache) lookup(key string) (known bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	err, known = c.known[key]
	return known, err
}

// checkFabric asks a child process, unless one has passed the same check since the machine started.
func checkFabric(ctx context.Context, r request, info device.Info) error {
	pass, keep := passNote(r, info)
	if keep && pass.Exists() {
		return nil
	}
	err := askChild(ctx, r)
	if keep && err == nil {
		pass.Save()
	}
	return err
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
