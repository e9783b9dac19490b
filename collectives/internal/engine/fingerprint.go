package engine

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/weft-gpu/weft/cftdev/include"
	"github.com/weft-gpu/weft/internal/device"
	"github.com/weft-gpu/weft/kernels"
	"github.com/weft-gpu/weft/tuning"
)

// launchRevision retires tuning tables. Raise it when a change to the plans or the geometry moves timings.
const launchRevision = 1

var kernelVersion = sync.OnceValues(func() (string, error) {
	hash := sha256.New()
	for _, files := range append([]fs.FS{include.FS}, kernels.Sources(device.Mapped, 0, 0)[0].Headers...) {
		err := fs.WalkDir(files, ".", func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			text, err := fs.ReadFile(files, path)
			hash.Write(text)
			return err
		})
		if err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%x.%d", hash.Sum(nil)[:6], launchRevision), nil
})

// FingerprintOf returns what a team's timings depend on.
func FingerprintOf(devices []*device.Device, mode device.Mode, channels int) (f tuning.Fingerprint, err error) {
	var ids, models, layout []string
	for _, d := range devices {
		info := d.Info()
		if !slices.Contains(ids, info.ID) {
			// Parts of a GPU, and hosts, can have one name and different sizes.
			ids, models = append(ids, info.ID), append(models, fmt.Sprintf("%s x%d", info.Name, info.Multiprocessors))
		}
		layout = append(layout, strconv.Itoa(slices.Index(ids, info.ID)))
	}
	if len(slices.Compact(slices.Clone(models))) == 1 {
		models = models[:1]
	}
	f = tuning.Fingerprint{Device: strings.Join(models, ", "), Transport: mode.String(), Layout: strings.Join(layout, ","), MaxCTAs: channels}
	if mode.Transport == device.Mapped && devices[0].Staged(mode.Transport) {
		f.Transport += ", staged"
	}
	f.Kernels, err = kernelVersion()
	return f, err
}
