package bench

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/internal/fileio/outfile"
)

type named interface{ names() []string }

// find returns the entry that has the given name, in any case.
func find[T named](what string, known []T, name string) (T, error) {
	var names []string
	for _, entry := range known {
		if slices.Contains(entry.names(), strings.ToLower(name)) {
			return entry, nil
		}
		names = append(names, entry.names()[0])
	}
	var none T
	return none, fmt.Errorf("%s: unknown value %.64q; use %s", what, name, strings.Join(names, ", "))
}

func isAll(name string) bool { return strings.EqualFold(name, "all") }

// choose returns the entries that have the given names, each once. "all" stands for those of all.
func choose[T named](flag string, known, all []T, given []string) ([]T, error) {
	var chosen []T
	for _, name := range given {
		picks := all
		if !isAll(name) {
			pick, err := find(flag, known, name)
			if err != nil {
				return nil, fmt.Errorf("%w or all", err)
			}
			picks = []T{pick}
		}
		for _, pick := range picks {
			if !slices.ContainsFunc(chosen, func(entry T) bool { return entry.names()[0] == pick.names()[0] }) {
				chosen = append(chosen, pick)
			}
		}
	}
	return chosen, nil
}

func inFlag(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", flag, err)
}

func oneOf[T ~string](flag string, value T, known ...T) error {
	var names []string
	for _, name := range known {
		if name == value {
			return nil
		}
		names = append(names, string(name))
	}
	return fmt.Errorf("%s: unknown value %.64q; use one of %s", flag, value, strings.Join(names, ", "))
}

func upTo[T int | time.Duration](flag string, value, limit T) error {
	switch {
	case value < 0:
		return fmt.Errorf("%s: %v is negative", flag, value)
	case value > limit:
		return fmt.Errorf("%s: %v is above the limit of %v", flag, value, limit)
	}
	return nil
}

func within[T int | float64](place string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("%s: %v is not from %v to %v", place, value, least, most)
	}
	return nil
}

// outputs are the files that receive a finished run. The zero value has none.
type outputs struct{ json, csv string }

// outputsFor checks before a run that its results can be written.
func outputsFor(jsonPath string) (o outputs, err error) {
	if jsonPath == "" {
		return o, nil
	}
	if o.json, err = outfile.Target(jsonPath); err == nil {
		o.csv, err = outfile.Target(strings.TrimSuffix(jsonPath, ".json") + ".csv")
	}
	return o, inFlag("--output_file", err)
}
