package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weft-gpu/weft/bench"
	"github.com/weft-gpu/weft/cmd/weft/internal/planview"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
)

// maxRanksListed bounds --steps all, whose output grows with the square of the ranks.
const maxRanksListed = 256

var planCollectives = plan.List(plan.Collectives())

var planHelp = `Show and prove the plan that a call would follow. It needs no GPU, and assumes hardware with all
of CFT's operations. COLLECTIVE is ` + planCollectives + `.
A plan that the verifier rejects makes the exit status non-zero.

With --topo the ranks are placed on a real machine's GPUs, and groups, rings and trees follow its links.

With --machine it shows instead what the cost model predicts there: each algorithm's time, and the
crossovers. COLLECTIVE is then allreduce by default.`

const planExamples = `  weft plan allreduce -g 72 -b 1M --algo tree
  weft plan allreduce -g 576 --algo hierarchical --group-size 72 --multicast group --steps none
  weft plan broadcast -g 8 -r 3 --algo ring --steps all --format json
  weft plan allgather --algo tree --format svg -O allgather.svg
  weft plan allreduce --topo host.json --algo ring
  weft plan --machine nvl72`

type planFlags struct {
	ranks, root, register, groupSize, maxCTAs    int
	size                                         byteSize
	dtype, op, algorithm, protocol, inner, outer string
	multicast, steps, machine, topo              string
	format                                       formatFlag
	output                                       outputFlag
	policy                                       policyFlag
	// linked and site describe the machine of --topo.
	linked                 plan.Machine
	site                   *planview.Site
	deterministic, inPlace bool
	given                  func(flag string) bool
}

func newPlanCommand() *cobra.Command {
	f := &planFlags{size: byteSize{bytes: 1 << 20}}
	cmd := &cobra.Command{
		Use:     "plan COLLECTIVE",
		Short:   "Show and prove a collective's plan, with no GPU",
		Long:    planHelp,
		Example: planExamples,
		RunE: func(cmd *cobra.Command, args []string) error {
			if f.given = cmd.Flags().Changed; f.given("machine") && len(args) == 0 {
				args = []string{"allreduce"}
			}
			if len(args) != 1 {
				return errors.New("name one collective: " + planCollectives)
			}
			if err := f.locate(cmd); err != nil {
				return err
			}
			if f.given("machine") {
				return f.predict(args[0], cmd.OutOrStdout())
			}
			return f.run(args[0], cmd.OutOrStdout())
		},
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.IntVarP(&f.ranks, "ngpus", "g", 8, fmt.Sprintf("ranks, up to %d", plan.MaxRanks))
	flags.VarP(&f.size, "minbytes", "b", "size of the longer buffer; K, M and G are binary")
	flags.StringVarP(&f.dtype, "datatype", "d", "float", "a dtype, as in weft bench")
	flags.StringVarP(&f.op, "op", "o", "sum", "an op, as in weft bench")
	flags.IntVarP(&f.root, "root", "r", 0, "root `rank` of a broadcast, reduce, gather or scatter")
	flags.IntVarP(&f.register, "local_register", "R", 2, "2 for symmetric buffers; 0 or 1 for plain ones")
	flags.BoolVar(&f.inPlace, "in-place", false, "the output is the input")
	flags.StringVar(&f.algorithm, "algo", "auto", "auto, one-shot, two-shot, ring, tree, multimem or hierarchical")
	flags.StringVar(&f.protocol, "protocol", "auto", "auto, packet, counted or bulk")
	flags.IntVar(&f.groupSize, "group-size", 0, "consecutive `ranks` in each group (default no groups)")
	flags.StringVar(&f.inner, "inner", "auto", "hierarchical's algorithm inside a group")
	flags.StringVar(&f.outer, "outer", "auto", "hierarchical's algorithm across groups")
	flags.StringVar(&f.multicast, "multicast", "team", "what a multicast reaches: team or group")
	flags.BoolVar(&f.deterministic, "deterministic", false, "allow only plans whose bits depend on neither position nor size")
	flags.IntVar(&f.maxCTAs, "max-ctas", 0, "CTA budget of each rank, on which auto depends (default 64)")
	flags.StringVar(&f.machine, "machine", "", "predict times on a100, h100, b200, pcie (8 GPUs each), nvl72, shared (one H200) or cpu")
	flags.StringVar(&f.topo, "topo", "", "plan for the machine in this `file`, from weft topo or nvidia-smi topo -m; - is standard input")
	f.policy.addTo(flags)
	flags.StringVar(&f.steps, "steps", "", "list the steps of this `rank`, or all, or none (default the root)")
	f.format.addTo(cmd, "text", "json", "svg")
	f.output.addTo(flags)
	return cmd
}

// locate places the ranks on the machine of --topo.
func (f *planFlags) locate(cmd *cobra.Command) error {
	switch {
	case !f.given("topo") && f.given("degraded"):
		return errors.New("--degraded: has no effect without --topo")
	case !f.given("topo"):
		return nil
	case f.given("machine"):
		return errors.New("--topo: a topology has no speeds, so it cannot go with --machine")
	}
	s, err := loadTopology(cmd, f.topo)
	if err != nil {
		return fmt.Errorf("--topo: %w", err)
	}
	gpus := len(s.VisibleGPUs())
	if !f.given("ngpus") {
		f.ranks = gpus
	}
	if f.ranks < 1 || f.ranks > gpus {
		return fmt.Errorf("--ngpus: %d is not from 1 to the %d GPUs of --topo", f.ranks, gpus)
	}
	p, err := f.policy.place(s, f.ranks, cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	if f.linked = p.Machine; f.linked.Links == nil {
		warn(cmd.ErrOrStderr(), "some paths are unknown, so the plan takes all links as equal")
	}
	f.site = &planview.Site{Path: func(from, to int) string { return string(s.Pairs[p.Ranks[from].GPU][p.Ranks[to].GPU].Path) }}
	for _, seat := range p.Ranks {
		f.site.GPUs = append(f.site.GPUs, s.GPUs[seat.GPU].Index)
	}
	return nil
}

func (f *planFlags) run(collective string, stdout io.Writer) error {
	scenario, call, err := f.scenario(collective)
	if err != nil {
		return err
	}
	options, err := f.options()
	if err != nil {
		return err
	}
	write, err := f.writer()
	if err != nil {
		return err
	}
	start := time.Now()
	route, err := collectives.Preview(scenario, options...)
	if err != nil {
		return err
	}
	call.Protocol, call.Site = route.Protocol.String(), f.site
	report, err := planview.New(route.Plan, call, time.Since(start))
	if err != nil {
		return err
	}
	return f.deliver(report, write, stdout)
}

type reportWriter func(*planview.Report, io.Writer) error

// deliver shows a rejected plan too, and then returns the verdict.
func (f *planFlags) deliver(report *planview.Report, write reportWriter, stdout io.Writer) error {
	if err := f.output.deliver(stdout, func(w io.Writer) error { return write(report, w) }); err != nil {
		return err
	}
	return report.Verdict()
}

func (f *planFlags) scenario(collective string) (s collectives.Scenario, call planview.Call, err error) {
	s = collectives.Scenario{Ranks: f.ranks, Root: f.root, Symmetric: f.register == 2, InPlace: f.inPlace}
	switch s.Collective, err = plan.ParseCollective(collective, plan.Collectives()); {
	case err != nil:
		return s, call, err
	case f.ranks < 1 || f.ranks > plan.MaxRanks:
		return s, call, fmt.Errorf("--ngpus: %d is not from 1 to %d", f.ranks, plan.MaxRanks)
	case f.root < 0 || f.root >= f.ranks:
		return s, call, fmt.Errorf("--root: %d is not from 0 to %d", f.root, f.ranks-1)
	case f.register < 0 || f.register > 2:
		return s, call, fmt.Errorf("--local_register: unknown value %d; use 0, 1 or 2", f.register)
	}
	if s.DType, err = bench.ParseDType(f.dtype); err != nil {
		return s, call, fmt.Errorf("--datatype: %w", err)
	}
	if s.Op, err = bench.ParseOp(f.op); err != nil {
		return s, call, fmt.Errorf("--op: %w", err)
	}
	if !s.Collective.MovesData() {
		if f.given("algo") || f.given("protocol") {
			err = errors.New("--algo and --protocol have no effect on a barrier, which has one plan")
		}
		return s, call, err
	}
	parts := s.Collective.Parts(f.ranks)
	s.Count = f.size.bytes / s.DType.Size() / parts
	if parts > 1 { // As in weft bench, each rank's share is whole units of 16 bytes.
		s.Count -= s.Count % (16 / s.DType.Size())
		if s.Count == 0 && f.size.bytes > 0 {
			return s, call, fmt.Errorf("--minbytes: %d leaves nothing for each rank; use at least %d", f.size.bytes, 16*parts)
		}
	}
	return s, planview.Call{Bytes: s.Count * parts * s.DType.Size(), DType: s.DType.String(), Op: strings.ToLower(f.op)}, nil
}

func (f *planFlags) options() ([]collectives.Option, error) {
	var algorithms [3]collectives.Algorithm
	for i, flag := range [...]struct{ name, value string }{{"algo", f.algorithm}, {"inner", f.inner}, {"outer", f.outer}} {
		var err error
		if algorithms[i], err = collectives.ParseAlgorithm(flag.value); err != nil {
			return nil, fmt.Errorf("--%s: %w", flag.name, err)
		}
		if i > 0 && f.given(flag.name) && algorithms[0] != collectives.Hierarchical && !f.given("machine") {
			return nil, fmt.Errorf("--%s: has no effect without --algo hierarchical", flag.name)
		}
	}
	machine := plan.Machine{GroupSize: cmp.Or(f.groupSize, f.linked.GroupSize), GroupMulticast: f.multicast == "group", Links: f.linked.Links}
	protocol, err := collectives.ParseProtocol(f.protocol)
	switch {
	case err != nil:
		return nil, fmt.Errorf("--protocol: %w", err)
	case f.given("group-size") && (f.groupSize < 1 || f.ranks%f.groupSize != 0):
		return nil, fmt.Errorf("--group-size: %d does not divide the %d ranks", f.groupSize, f.ranks)
	case f.multicast != "team" && f.multicast != "group":
		return nil, fmt.Errorf("--multicast: unknown value %.64q; use team or group", f.multicast)
	case machine.GroupMulticast && machine.GroupSize == 0:
		return nil, errors.New("--multicast: group needs --group-size")
	case f.given("max-ctas") && f.maxCTAs < 1:
		return nil, errors.New("--max-ctas: must be at least 1")
	}
	options := []collectives.Option{
		collectives.WithAlgorithm(algorithms[0]), collectives.WithLevels(algorithms[1], algorithms[2]),
		collectives.WithProtocol(protocol), collectives.WithDeterministic(f.deterministic),
		collectives.WithMachine(machine),
	}
	if f.given("max-ctas") {
		options = append(options, collectives.WithMaxCTAs(f.maxCTAs))
	}
	return options, nil
}

func (f *planFlags) writer() (reportWriter, error) {
	ranks, err := f.listedRanks()
	switch {
	case err != nil:
		return nil, err
	case f.format.name == "text":
		return func(r *planview.Report, w io.Writer) error { return r.WriteText(w, ranks) }, nil
	case f.format.name == "json":
		return func(r *planview.Report, w io.Writer) error { return r.WriteJSON(w, ranks) }, nil
	case f.given("steps"):
		return nil, errors.New("--steps: has no effect on a picture, which shows every rank")
	}
	return (*planview.Report).WriteSVG, nil
}

func (f *planFlags) listedRanks() (ranks []int, err error) {
	switch {
	case !f.given("steps"):
		return []int{f.root}, nil
	case f.steps == "none":
		return nil, nil
	case f.steps == "all" && f.ranks > maxRanksListed:
		return nil, fmt.Errorf("--steps: all lists at most %d ranks; name one", maxRanksListed)
	case f.steps == "all":
		for rank := range f.ranks {
			ranks = append(ranks, rank)
		}
		return ranks, nil
	}
	rank, err := strconv.Atoi(f.steps)
	if err != nil || rank < 0 || rank >= f.ranks {
		return nil, fmt.Errorf("--steps: %.64q is not a rank from 0 to %d, all or none", f.steps, f.ranks-1)
	}
	return []int{rank}, nil
}
