package kernelcache

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/internal/sys/nvrtc"
)

// echoCompiler gives a description of its input as the cubin, and counts its runs.
type echoCompiler struct {
	identity string
	runs     atomic.Int32
	before   func() error
}

func (c *echoCompiler) Identity() string { return c.identity }

func (c *echoCompiler) Compile(p nvrtc.Program) (nvrtc.Output, error) {
	c.runs.Add(1)
	if c.before != nil {
		if err := c.before(); err != nil {
			return nvrtc.Output{}, err
		}
	}
	return nvrtc.Output{Cubin: fmt.Append(nil, c.identity, p)}, nil
}

func oneHeader(name, text string) []fs.FS {
	return []fs.FS{fstest.MapFS{name: {Data: []byte(text)}}}
}

func mustBuild(t *testing.T, c compiler, cache store, target string, source Source) []byte {
	t.Helper()
	cubins, err := build(t.Context(), c, cache, target, []Source{source})
	require.NoError(t, err)
	return cubins[0]
}

func TestEveryInputIsPartOfTheKey(t *testing.T) {
	cache, c := store{dir: t.TempDir()}, &echoCompiler{identity: "13.0.1"}
	sources := []Source{
		{Name: "a", Text: "x"},
		{Name: "b", Text: "x"},
		{Name: "a", Text: "y"},
		{Name: "ax"},
		{Name: "a", Text: "x", Defines: []string{"A=1"}},
		{Name: "a", Text: "x", Defines: []string{"A=2"}},
		{Name: "a", Text: "x", Headers: oneHeader("dir/h", "1")},
		{Name: "a", Text: "x", Headers: oneHeader("dir/h", "2")},
		{Name: "a", Text: "x", Headers: oneHeader("dir/g", "1")},
	}
	var cold [][]byte
	for _, source := range sources {
		cold = append(cold, mustBuild(t, c, cache, "sm_90", source))
	}
	warm, err := build(t.Context(), c, cache, "sm_90", sources)
	require.NoError(t, err)
	assert.Equal(t, cold, warm)
	assert.EqualValues(t, len(sources), c.runs.Load())

	assert.NotEqual(t, cold[0], mustBuild(t, c, cache, "sm_80", sources[0]))
	assert.NotEqual(t, cold[0], mustBuild(t, &echoCompiler{identity: "13.0.2"}, cache, "sm_90", sources[0]))
}

func TestADamagedEntryIsRebuilt(t *testing.T) {
	overwrite := func(offset int) func(*os.File) error {
		return func(f *os.File) error {
			_, err := f.WriteAt([]byte{0xff}, int64(offset))
			return err
		}
	}
	for name, damage := range map[string]func(*os.File) error{
		"empty":         func(f *os.File) error { return f.Truncate(0) },
		"cut short":     func(f *os.File) error { return f.Truncate(int64(headerBytes) + 1) },
		"oversized":     func(f *os.File) error { return f.Truncate(1 << 36) },
		"other version": overwrite(len(formatLine) - 2),
		"changed cubin": overwrite(headerBytes + 1),
	} {
		t.Run(name, func(t *testing.T) {
			cache, c, source := store{dir: t.TempDir()}, &echoCompiler{}, Source{Name: "a"}
			want := mustBuild(t, c, cache, "sm_90", source)
			entries, err := os.ReadDir(cache.dir)
			require.NoError(t, err)
			require.Len(t, entries, 1)
			file, err := os.OpenFile(filepath.Join(cache.dir, entries[0].Name()), os.O_WRONLY, 0)
			require.NoError(t, err)
			require.NoError(t, errors.Join(damage(file), file.Close()))

			assert.Equal(t, want, mustBuild(t, c, cache, "sm_90", source))
			assert.Equal(t, want, mustBuild(t, c, cache, "sm_90", source))
			assert.EqualValues(t, 2, c.runs.Load(), "one rebuild repairs the entry")
		})
	}
}

func TestBuildsShareTheWork(t *testing.T) {
	cache, sources := store{dir: t.TempDir()}, []Source{{Name: "slow"}, {Name: "quick"}}
	begun, resume := make(chan struct{}), make(chan struct{})
	first := &echoCompiler{before: func() error { close(begun); <-resume; return nil }}
	second := &echoCompiler{before: sync.OnceValue(func() error { close(resume); return nil })}
	var slow [][]byte
	var other sync.WaitGroup
	other.Go(func() { slow, _ = build(t.Context(), first, cache, "sm_90", sources[:1]) })
	<-begun
	both, err := build(t.Context(), second, cache, "sm_90", sources)
	other.Wait()
	require.NoError(t, err)
	assert.Equal(t, slow, both[:1])
	assert.EqualValues(t, 1, second.runs.Load())
	entries, err := os.ReadDir(cache.dir)
	require.NoError(t, err)
	assert.Len(t, entries, 2, "a lock was left")
}

func TestBuildNeedsNoCacheFolder(t *testing.T) {
	notAFolder := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(notAFolder, nil, 0o600))
	t.Setenv("WEFT_CACHE_DIR", "")
	t.Setenv("XDG_CACHE_HOME", "")
	for _, home := range []string{"", notAFolder} {
		t.Setenv("HOME", home)
		c := &echoCompiler{identity: rand.Text()}
		for range 2 {
			assert.NotEmpty(t, mustBuild(t, c, defaultStore(), "sm_90", Source{Name: "a"}))
		}
		assert.EqualValues(t, 1, c.runs.Load(), "a second GPU compiles nothing")
	}
}

func TestRacingBuildsCompileOnce(t *testing.T) {
	cache, source := store{dir: filepath.Join(t.TempDir(), "new")}, Source{Name: "a"}
	want := mustBuild(t, &echoCompiler{}, store{}, "sm_90", source)
	var finished sync.WaitGroup
	c := &echoCompiler{}
	for range 8 {
		finished.Go(func() {
			cubins, err := build(t.Context(), c, cache, "sm_90", []Source{source})
			assert.NoError(t, err)
			assert.Equal(t, [][]byte{want}, cubins)
		})
	}
	finished.Wait()
	entries, err := os.ReadDir(cache.dir)
	require.NoError(t, err)
	assert.Len(t, entries, 1)
	assert.EqualValues(t, 1, c.runs.Load())
}

func TestCancellingDoesNotWaitForTheCompiler(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	release := make(chan struct{})
	defer close(release)
	c := &echoCompiler{identity: rand.Text(), before: func() error { cancel(); <-release; return nil }}
	_, err := build(ctx, c, store{}, "sm_90", []Source{{Name: "a"}})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestBuildReportsBadSources(t *testing.T) {
	rejected := errors.New("rejected")
	_, err := build(t.Context(), &echoCompiler{before: func() error { return rejected }}, store{}, "sm_90", []Source{{}})
	require.ErrorIs(t, err, rejected)

	twice := Source{Name: "a", Headers: append(oneHeader("h", "1"), oneHeader("h", "2")...)}
	_, err = build(t.Context(), &echoCompiler{}, store{}, "sm_90", []Source{twice})
	assert.ErrorContains(t, err, "h is given twice")
}
