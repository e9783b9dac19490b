package bench

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weft-gpu/weft/internal/fileio/jsonfile"
)

const (
	maxFileBytes = 16 << 20
	// A call that takes less than a picosecond or more than a day was not measured.
	leastMicroseconds, mostMicroseconds = 1e-6, 86400e6
)

// Load reads results that a sweep saved, from a file of at most 16 MiB. An error names the file and the
// place in it. Load blocks while it reads.
func Load(path string) (*Results, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	results, err := readResults(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	results.path = path
	return results, nil
}

func readResults(r io.Reader) (*Results, error) {
	text, err := jsonfile.ReadText(r, maxFileBytes)
	if err != nil {
		return nil, err
	}
	results := &Results{}
	err = jsonfile.Decode(text, resultsFormat, resultsVersion, results)
	if _, ok := errors.AsType[*time.ParseError](err); ok {
		return nil, errors.New("started: want a time such as 2026-01-31T12:00:00Z")
	} else if err != nil {
		return nil, err
	}
	return results, results.validate()
}

// validate checks what a report relies on, and brings names to their usual spelling.
func (r *Results) validate() error {
	c := &r.Config
	fillDefaults(c)
	r.Transport.Name = strings.ToLower(r.Transport.Name)
	mostRanks := maxRanks
	if r.Job != nil {
		mostRanks = maxJobRanks
	}
	err := cmp.Or(
		within("config.ranks", c.Ranks, 1, mostRanks), within("config.max_ctas", c.MaxCTAs, 1, maxCTAs),
		within("devices: their number", len(r.Devices), 1, c.Ranks), within("rows: their number", len(r.Rows), 1, maxRows),
		oneOf("transport.name", r.Transport.Name, "fabric", "mapped", "cpu"),
	)
	if job := r.Job; job != nil {
		err = cmp.Or(err, within("job.processes", job.Processes, c.Ranks, c.Ranks), within("job.hosts", job.Hosts, 1, c.Ranks),
			within("job.ranks: their number", len(job.Ranks), c.Ranks, c.Ranks))
	}
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(r.Devices, func(d Device) bool { return strings.TrimSpace(d.Name) == "" }); i >= 0 {
		return fmt.Errorf("devices[%d].name: it is empty, and a figure must name its hardware", i)
	}
	for i := range r.Rows {
		row := &r.Rows[i]
		row.Collective = strings.ToLower(cmp.Or(row.Collective, c.Collective))
		if err := row.validate(mostRanks); err != nil {
			return fmt.Errorf("rows[%d].%w", i, err)
		}
	}
	return nil
}

func (r *Row) validate(mostRanks int) error {
	dtype, typeErr := parseDType(r.DType)
	r.DType, r.Op = dtype.name, strings.ToLower(r.Op)
	opErr := oneOf("op", r.Op, "none")
	if collectiveOf(r.Collective).Reduces() {
		_, opErr = parseOp(r.Op)
	}
	err := cmp.Or(oneOf("collective", r.Collective, benchmarks()...), typeErr, opErr,
		within("bytes", r.Bytes, 0, maxBytes), within("count", r.Count, min(r.Bytes, 1), r.Bytes), within("root", r.Root, noRoot, mostRanks-1))
	if r.Collective == rmsNorm {
		err = cmp.Or(err, within("hidden", r.Hidden, 1, maxHidden), within("tokens", r.Tokens, 1, maxTokens),
			within("count", r.Count, r.Hidden*r.Tokens, r.Hidden*r.Tokens))
	} else if r.Hidden != 0 || r.Tokens != 0 {
		err = cmp.Or(err, errors.New("hidden and tokens: only rmsnorm has them"))
	}
	if err != nil {
		return err
	}
	for i := range r.Series {
		s := &r.Series[i]
		if err := s.validate(r.Count > 0); err != nil {
			return fmt.Errorf("series[%d].%w", i, err)
		}
		if slices.ContainsFunc(r.Series[:i], func(other Series) bool { return other.Subject == s.Subject && other.Mode == s.Mode }) {
			return fmt.Errorf("series[%d]: %s %s is given twice", i, s.Subject, s.Mode)
		}
	}
	if r.best(subjectWeft, outOfPlace) == nil {
		return errors.New("series: weft out-of-place is missing")
	}
	return nil
}

func (s *Series) validate(movesData bool) error {
	s.Subject, s.Mode = strings.ToLower(s.Subject), strings.ToLower(s.Mode)
	problems := []error{
		oneOf("subject", s.Subject, subjectWeft, subjectNCCLPlain, subjectNCCLWindows, subjectNCCLWide,
			subjectFloor+"1x", subjectFloor+"2x", subjectCopy, subjectLaunch, subjectUnfused, subjectNorm),
		oneOf("mode", mode(s.Mode), outOfPlace, inPlace, rotating, single, onHost),
	}
	if movesData {
		problems = append(problems, within("median_us", s.Median, leastMicroseconds, mostMicroseconds))
	}
	if s.Wrong != nil {
		problems = append(problems, within("wrong", *s.Wrong, 0, maxJobRanks*maxBytes))
	}
	return cmp.Or(problems...)
}
