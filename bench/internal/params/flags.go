package params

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

// InFlag puts a flag's name before an error, if there is one.
func InFlag(flag string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", flag, err)
}

// OneOf refuses a value that is not a known one.
func OneOf[T ~string](flag string, value T, known ...T) error {
	var names []string
	for _, name := range known {
		if name == value {
			return nil
		}
		names = append(names, string(name))
	}
	return fmt.Errorf("%s: unknown value %.64q; use one of %s", flag, value, strings.Join(names, ", "))
}

// UpTo refuses a flag's value that is negative or above a limit.
func UpTo[T int | time.Duration](flag string, value, limit T) error {
	switch {
	case value < 0:
		return fmt.Errorf("%s: %v is negative", flag, value)
	case value > limit:
		return fmt.Errorf("%s: %v is above the limit of %v", flag, value, limit)
	}
	return nil
}

// Within refuses a value outside a range.
func Within[T int | float64](place string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("%s: %v is not from %v to %v", place, value, least, most)
	}
	return nil
}

// Outputs are the files that receive a finished run. The zero value has none.
type Outputs struct{ JSON, CSV string }

// OutputsFor checks before a run that its results can be written.
func OutputsFor(jsonPath string) (o Outputs, err error) {
	if jsonPath == "" {
		return o, nil
	}
	if o.JSON, err = outfile.Target(jsonPath); err == nil {
		o.CSV, err = outfile.Target(strings.TrimSuffix(jsonPath, ".json") + ".csv")
	}
	return o, InFlag("--output_file", err)
}
