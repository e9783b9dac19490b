package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weft-gpu/weft/internal/fileio/outfile"
	"github.com/weft-gpu/weft/topology"
)

// outputFlag is --output: the file that stands in for standard output.
type outputFlag string

func (o *outputFlag) addTo(flags *pflag.FlagSet) { flags.VarP(o, "output", "O", "write to this file") }
func (o *outputFlag) String() string             { return string(*o) }
func (o *outputFlag) Type() string               { return "file" }

func (o *outputFlag) Set(path string) error {
	if *o = outputFlag(path); path == "" {
		return errors.New("it cannot be empty")
	}
	return nil
}

// deliver passes on all that write makes, or none of it.
func (o *outputFlag) deliver(stdout io.Writer, write func(io.Writer) error) error {
	var out bytes.Buffer
	if err := write(&out); err != nil {
		return err
	}
	flush := writeBytes(out.Bytes())
	if *o == "" {
		return flush(stdout)
	}
	target, err := outfile.Target(string(*o))
	if err == nil {
		err = outfile.Replace(target, flush)
	}
	if err != nil {
		return fmt.Errorf("--output: %w", err)
	}
	return nil
}

// formatFlag is --format, and --json for short.
type formatFlag struct {
	name    string
	allowed []string // the default first
}

func (f *formatFlag) addTo(cmd *cobra.Command, allowed ...string) {
	f.name, f.allowed = allowed[0], allowed
	cmd.Flags().Var(f, "format", f.choices())
	cmd.Flags().BoolFunc("json", "the same as --format json", func(text string) error {
		wanted, err := strconv.ParseBool(text)
		if wanted {
			f.name = "json"
		}
		return err
	})
	cmd.MarkFlagsMutuallyExclusive("format", "json")
}

func (f *formatFlag) String() string { return f.name }
func (f *formatFlag) Type() string   { return "format" }

func (f *formatFlag) choices() string {
	last := len(f.allowed) - 1
	return strings.Join(f.allowed[:last], ", ") + " or " + f.allowed[last]
}

func (f *formatFlag) Set(name string) error {
	if !slices.Contains(f.allowed, name) {
		return errors.New("use " + f.choices())
	}
	f.name = name
	return nil
}

// policyFlag is --degraded.
type policyFlag topology.Policy

func (p *policyFlag) addTo(flags *pflag.FlagSet) {
	flags.Var(p, "degraded", "if the ranks need a degraded link: warn or refuse")
}
func (p *policyFlag) String() string { return topology.Policy(*p).String() }
func (p *policyFlag) Type() string   { return "policy" }

func (p *policyFlag) Set(name string) error {
	for _, policy := range []topology.Policy{topology.Warn, topology.Refuse} {
		if name == policy.String() {
			*p = policyFlag(policy)
			return nil
		}
	}
	return errors.New("use warn or refuse")
}

func (p *policyFlag) place(s *topology.Snapshot, ranks int, stderr io.Writer) (*topology.Placement, error) {
	placement, err := s.Place(ranks, topology.Policy(*p))
	if errors.Is(err, topology.ErrDegraded) {
		return nil, fmt.Errorf("%w; --degraded warn would carry on", err)
	} else if err != nil {
		return nil, err
	}
	for _, f := range placement.Degraded {
		warn(stderr, "carrying on with a degraded link: "+f.Text)
	}
	return placement, nil
}
