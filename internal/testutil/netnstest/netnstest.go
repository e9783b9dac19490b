// Package netnstest gives a test two hosts: network namespaces joined by a veth pair, and by nothing else.
package netnstest

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const device = "wire"

// Host is a network namespace.
type Host struct {
	// Name resolves to IP on the other host, and to 127.0.1.1 on this one, as Debian has it.
	Name, IP string

	namespace, hostsFile string
}

// Pair makes two hosts, and removes them when the test ends. Where it cannot, it skips the test, or fails it
// if WEFT_REQUIRE lists netns or all.
func Pair(t testing.TB) (a, b Host) {
	t.Helper()
	if os.Geteuid() != 0 {
		skip(t, "only root can make network namespaces")
	}
	if _, err := exec.LookPath("ip"); err != nil {
		skip(t, "there is no ip command: install iproute2")
	}
	dir, prefix := t.TempDir(), "weft-"+rand.Text()[:8]
	a = Host{"node-a", "192.0.2.1", prefix + "-a", filepath.Join(dir, "a")}
	b = Host{"node-b", "192.0.2.2", prefix + "-b", filepath.Join(dir, "b")}
	for _, h := range []Host{a, b} {
		if err := ip("netns", "add", h.namespace); err != nil {
			skip(t, err.Error())
		}
		t.Cleanup(func() { require.NoError(t, ip("netns", "delete", h.namespace)) })
	}
	if err := ip("-n", a.namespace, "link", "add", device, "type", "veth", "peer", "name", device, "netns", b.namespace); err != nil {
		skip(t, err.Error())
	}
	for h, other := range map[Host]Host{a: b, b: a} {
		require.NoError(t, ip("-n", h.namespace, "address", "add", h.IP+"/24", "dev", device))
		require.NoError(t, ip("-n", h.namespace, "link", "set", device, "up"))
		require.NoError(t, ip("-n", h.namespace, "link", "set", "lo", "up"))
		names := fmt.Appendf(nil, "127.0.0.1 localhost\n127.0.1.1 %s\n%s %s\n", h.Name, other.IP, other.Name)
		require.NoError(t, os.WriteFile(h.hostsFile, names, 0o644))
	}
	return a, b
}

// Command is like exec.CommandContext, but the program runs on the host. The command's process is the program's.
func (h Host) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	// ip gives the process its own mounts, so other processes do not see this one.
	const script = `mount --bind "$0" /etc/hosts && exec "$@"`
	return exec.CommandContext(ctx, "ip", append([]string{"netns", "exec", h.namespace, "sh", "-c", script, h.hostsFile, program}, args...)...)
}

// Unplug takes the host's link down, as if it had lost power.
func (h Host) Unplug(t testing.TB) {
	t.Helper()
	require.NoError(t, ip("-n", h.namespace, "link", "set", device, "down"))
}

// Replug undoes Unplug.
func (h Host) Replug(t testing.TB) {
	t.Helper()
	require.NoError(t, ip("-n", h.namespace, "link", "set", device, "up"))
}

func ip(args ...string) error {
	if output, err := exec.Command("ip", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("ip %q: %w: %s", args, err, output)
	}
	return nil
}

// skip repeats testdev.Skip, which would make an import cycle in the rendezvous's tests.
func skip(t testing.TB, why string) {
	t.Helper()
	required := strings.FieldsFunc(os.Getenv("WEFT_REQUIRE"), func(r rune) bool { return r == ',' || r == ' ' })
	if slices.Contains(required, "netns") || slices.Contains(required, "all") {
		t.Fatalf("WEFT_REQUIRE demands netns: %s", why)
	}
	t.Skipf("needs netns: %s", why)
}
