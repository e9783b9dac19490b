package launch_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/job/launch"
	"github.com/weft-gpu/weft/internal/testutil/launchtest"
)

const reportArgument = "report-job"

func TestMain(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != reportArgument {
		os.Exit(m.Run())
	}
	if err := reportJob(os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func reportJob(dir string) error {
	job, err := launch.FromEnv(os.Getenv)
	if err != nil {
		return err
	}
	text, err := json.Marshal(job)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, fmt.Sprint(job.Rank, "-", os.Getpid())), text, 0o600)
}

// jobsUnder returns what each process that prefix starts makes of its variables, by address and then by rank.
func jobsUnder(t *testing.T, prefix ...string) map[string][]launch.Job {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	dir := t.TempDir()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, prefix[0], slices.Concat(prefix[1:], []string{self, reportArgument, dir})...)
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, patience
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	files, err := os.ReadDir(dir)
	require.NoError(t, err)
	jobs := map[string][]launch.Job{}
	for _, file := range files {
		text, err := os.ReadFile(filepath.Join(dir, file.Name()))
		require.NoError(t, err)
		var job launch.Job
		require.NoError(t, json.Unmarshal(text, &job))
		jobs[job.Address] = append(jobs[job.Address], job)
	}
	return jobs
}

func requireJobs(t *testing.T, jobs map[string][]launch.Job, count int, launcher string, size int) {
	t.Helper()
	require.Len(t, jobs, count)
	for address, ranks := range jobs {
		require.Regexp(t, "^@.{1,79}$", address)
		require.Len(t, ranks, size)
		for i, got := range ranks {
			require.Equal(t, launch.Job{
				Launcher: launcher, Rank: i, Size: size, LocalRank: i, Address: address, Fallbacks: []string{},
				Token: ranks[0].Token, Identity: ranks[0].Identity, Origin: got.Origin, EndedAt: ranks[0].EndedAt,
			}, got)
		}
	}
}

func TestUnderRealLaunchers(t *testing.T) {
	for _, launcher := range launchtest.Launchers() {
		t.Run(launcher, func(t *testing.T) {
			requireJobs(t, jobsUnder(t, launchtest.Prefix(t, launcher, 3)...), 1, launcher, 3)
			if testing.Short() {
				return
			}
			weftRunInside := slices.Concat(launchtest.Prefix(t, launcher, 2), launchtest.Prefix(t, launchtest.WeftRun, 3))
			requireJobs(t, jobsUnder(t, weftRunInside...), 2, launchtest.WeftRun, 3)
			weftRunOutside := slices.Concat(launchtest.Prefix(t, launchtest.WeftRun, 1), launchtest.Prefix(t, launcher, 2))
			requireJobs(t, jobsUnder(t, weftRunOutside...), 1, launcher, 2)
		})
	}
}
