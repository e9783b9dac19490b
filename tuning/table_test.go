package tuning_test

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/tuning"
)

var (
	fingerprint = tuning.Fingerprint{Device: `Some "GPU" x132`, Transport: "mapped", Layout: "0,0", MaxCTAs: 16, Kernels: "abc.1"}
	allReduce   = tuning.Case{Collective: plan.AllReduce, Elements: tuning.Sum32, Buffers: tuning.Plain}
	oneShot     = tuning.Choice{Algorithm: plan.OneShot, Protocol: tuning.Packet, CTAs: 16}
	twoShot     = tuning.Choice{Algorithm: plan.TwoShot, Protocol: tuning.Bulk, CTAs: 16}
	tiled       = tuning.Choice{Algorithm: plan.TwoShot, Protocol: tuning.Bulk, CTAs: 8, TileBytes: 16 << 10}
	ring        = tuning.Choice{Algorithm: plan.Ring, Protocol: tuning.Counted, CTAs: 16}
)

func sampleTable() *tuning.Table {
	return &tuning.Table{Fingerprint: fingerprint, Entries: []tuning.Entry{{Case: allReduce, Ranges: []tuning.Range{
		{Choice: oneShot}, {FromBytes: 1000, Choice: twoShot}, {FromBytes: 5000, Choice: ring, Fallback: tiled},
	}}}}
}

func sampleText(t *testing.T) string {
	t.Helper()
	text, err := sampleTable().Encode()
	require.NoError(t, err)
	return string(text)
}

func writeFile(t *testing.T, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestLookupFindsTheRange(t *testing.T) {
	for size, want := range map[int64]tuning.Choice{0: oneShot, 999: oneShot, 1000: twoShot, 4999: twoShot, 5000: ring, math.MaxInt64: ring} {
		r, ok := sampleTable().Lookup(allReduce, size)
		require.True(t, ok)
		assert.Equal(t, want, r.Choice, size)
	}
	_, ok := sampleTable().Lookup(tuning.Cases()[0], 0)
	assert.False(t, ok)
}

func TestTablesLoadAsEditorsSaveThem(t *testing.T) {
	text := sampleText(t)
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for name, variant := range map[string]string{
		"as written":    text,
		"BOM and CRLF":  "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"),
		"UTF-16":        wide,
		"upper case":    strings.ToUpper(text),
		"float version": strings.Replace(text, `"version": 1`, `"version": 1.0`, 1),
		"exponent":      strings.Replace(text, "1000", "1.0e3", 1),
		"no group size": strings.Replace(text, `"group_size": 0,`, "", 1),
	} {
		table, err := tuning.Load(writeFile(t, t.TempDir(), "t.json", variant))
		require.NoError(t, err, name)
		assert.Equal(t, sampleTable().Entries, table.Entries, name)
		assert.Empty(t, table.Fingerprint.Mismatch(fingerprint), name)
		assert.Equal(t, sampleTable().String(), table.String(), name)
	}
}

func TestADamagedTableIsRefusedWithItsPlace(t *testing.T) {
	text := sampleText(t)
	swap := func(old, with string) string {
		require.Contains(t, text, old)
		return strings.Replace(text, old, with, 1)
	}
	broadcast := strings.Replace(swap(`"AllReduce"`, `"Broadcast"`), `"sum32"`, `"copy"`, 1)
	for damaged, want := range map[string]string{
		"":                                      `line 1, column 1: unexpected end`,
		"[]":                                    `line 1, column 1: the file: want struct, not array`,
		text[:len(text)-20]:                     `line 1\d, column \d+: unexpected end`,
		text + "{}":                             `line 20, column 1: invalid character`,
		`{"future": true, "version": 2}`:        `it has version 2, and this Weft reads up to 1`,
		swap(`"version": 1,`, ""):               `no valid version`,
		swap(`"version": 1`, `"version": 0`):    `no valid version`,
		swap(`"ring"`, `"rign"`):                `line 15, .*ranges\[2\].algorithm: unknown algorithm "rign": want one of one-shot`,
		swap(`"tile_bytes"`, `"tile"`):          `line 16, .*unknown key "tile": want one of algorithm, protocol, ctas, tile_bytes`,
		swap(`"ctas": 8`, `"ctas":8,"CTAs":4`):  `line 16, .*"ctas" is given twice`,
		swap(`"ctas": 8`, `"ctas": 17`):         `line 15, .*fallback: ctas is 17: want 1 to max_ctas, 16`,
		swap(`"ctas": 8`, `"ctas": "8"`):        `line 16, .*ctas: want a whole number`,
		swap(`1000`, `1.5`):                     `line 14, .*from_bytes: want a whole number`,
		swap(`1000`, `1e999`):                   `line 14, .*from_bytes: .*not number 1e999`,
		swap(`1000`, `[{}]`):                    `line 14, .*from_bytes: want a whole number`,
		swap(`"from_bytes": 0, `, ""):           `line 13, .*from_bytes: want a whole number`,
		swap(`"protocol": "counted", `, ""):     `line 16, .*ranges\[2\].protocol: want text`,
		swap(`"ring",`, `"ring", "layout": 1,`): `line 15, .*unknown key "layout"`,
		swap(`1000`, `null`):                    `line 14, .*from_bytes: want a whole number`,
		swap(`1000`, `6000`):                    `line 15, .*from_bytes is 5000: want more than the 6000`,
		swap(`16384`, `1000`):                   `tile_bytes is 1000: want a multiple of 4096`,
		swap(`"one-shot"`, `"multimem"`):        `line 13, .*multimem cannot use packets`,
		swap(`"sum32"`, `"copy"`):               `line 12, .*entries\[0\]: elements is copy`,
		broadcast:                               `line 14, .*there is no two-shot Broadcast`,
		text + strings.Repeat(" ", 16<<20):      `larger than 16 MiB`,
		strings.Repeat("[", 1<<20):              `line 1, .*depth`,
		swap(`"layout": "0,0"`, `"layout": ""`): `line 3, .*fingerprint: want a device`,
	} {
		table, err := tuning.Load(writeFile(t, t.TempDir(), "mine.json", damaged))
		require.Error(t, err, want)
		assert.Nil(t, table)
		assert.Regexp(t, `mine\.json": .*`+want, err.Error())
	}
}

func TestOnlyRegularFilesAreReadOrReplaced(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe.json")
	require.NoError(t, syscall.Mkfifo(pipe, 0o600))
	_, err := tuning.Load(pipe)
	assert.ErrorContains(t, err, "not a regular file")
	assert.ErrorContains(t, sampleTable().Save(pipe), "not a regular file")
	_, err = tuning.Load(pipe + ".missing")
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestAReaderNeverSeesHalfASave(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new", "folder")
	path := filepath.Join(dir, "t.json")
	require.NoError(t, sampleTable().Save(path))
	var writers sync.WaitGroup
	for range 2 {
		writers.Go(func() {
			for range 10 {
				assert.NoError(t, sampleTable().Save(path))
			}
		})
	}
	for range 200 {
		_, err := tuning.Load(path)
		require.NoError(t, err)
	}
	writers.Wait()
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, left, 1)
}

func TestSearch(t *testing.T) {
	text, own := sampleText(t), fingerprint.FileName()
	separate := strings.Replace(text, `"0,0"`, `"0,1"`, 1)
	for name, c := range map[string]struct {
		files                map[string]string
		found, skipped, fail string
	}{
		"nothing":                {},
		"by its name":            {files: map[string]string{"a.json": text, own: text}, found: own},
		"name in another case":   {files: map[string]string{strings.ToUpper(own): text}, found: strings.ToUpper(own)},
		"renamed":                {files: map[string]string{"a.json": separate, "b.JSON": text}, found: "b.JSON", skipped: "a.json"},
		"other layout":           {files: map[string]string{own: separate}, skipped: `it is for layout "0,1", not "0,0"`},
		"damaged, and not ours":  {files: map[string]string{"a.json": "{", "notes.txt": "{"}, skipped: `a.json": line 1`},
		"not a table":            {files: map[string]string{"a.json": `{"b": 1}`}, skipped: `no valid version`},
		"damaged, with our name": {files: map[string]string{own: "{"}, fail: own},
		"misspelt, and ours":     {files: map[string]string{"a.json": strings.Replace(text, "ring", "rign", 1)}, fail: `a.json": line 15`},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for name, text := range c.files {
				writeFile(t, dir, name, text)
			}
			found, err := tuning.Search(dir, fingerprint)
			if c.fail != "" {
				require.ErrorContains(t, err, c.fail)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.found, strings.TrimPrefix(found.Path, dir+"/"))
			assert.Equal(t, c.found != "", found.Table != nil)
			assert.Equal(t, c.skipped != "", len(found.Skipped) == 1, found.Skipped)
			assert.Contains(t, strings.Join(found.Skipped, "\n"), c.skipped)
		})
	}
}

func TestDir(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", "/config")
	for value, want := range map[string]string{"": "/config/weft/tuning", "off": "", "/tables": "/tables"} {
		t.Setenv("WEFT_TUNING_DIR", value)
		assert.Equal(t, want, tuning.Dir())
	}
}

func TestSamplesSurviveAFile(t *testing.T) {
	want := tuning.Observation{Ranks: 2, MaxCTAs: 16, Sample: tuning.Sample{
		Trial: tuning.Trial{Case: allReduce, Bytes: 1 << 33, Choice: tiled}, Microseconds: 2.75, Repeats: 5,
	}}
	var file bytes.Buffer
	w, err := tuning.NewSampleWriter(&file)
	require.NoError(t, err)
	require.NoError(t, w.Write(want))
	_, err = tuning.ReadSamples(strings.NewReader(strings.Replace(file.String(), "bulk", "bluk", 1)))
	assert.ErrorContains(t, err, `line 2: unknown protocol "bluk"`)
	got, err := tuning.ReadSamples(&file)
	require.NoError(t, err)
	assert.Equal(t, []tuning.Observation{want}, got)
}
