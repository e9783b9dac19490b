package tuning

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
)

var sampleColumns = []string{
	"ranks", "max_ctas", "collective", "elements", "buffers", "bytes", "algorithm", "protocol", "ctas", "tile_bytes", "repeats", "us",
}

// maxSamples bounds what ReadSamples takes.
const maxSamples = 1 << 20

// Observation is a sample with the communicator that it came from.
type Observation struct {
	Ranks, MaxCTAs int
	Sample
}

// SampleWriter writes observations as CSV.
type SampleWriter struct{ csv *csv.Writer }

// NewSampleWriter writes the header to w.
func NewSampleWriter(w io.Writer) (*SampleWriter, error) {
	s := &SampleWriter{csv.NewWriter(w)}
	return s, s.csv.WriteAll([][]string{sampleColumns})
}

// Write writes one row at once, so that a run that is cut short keeps what it has measured.
func (s *SampleWriter) Write(o Observation) error {
	c := o.Choice
	return s.csv.WriteAll([][]string{{
		strconv.Itoa(o.Ranks), strconv.Itoa(o.MaxCTAs), o.Collective.String(), o.Elements.String(), o.Buffers.String(),
		strconv.FormatInt(o.Bytes, 10), c.Algorithm.String(), c.Protocol.String(), strconv.Itoa(c.CTAs), strconv.Itoa(c.TileBytes),
		strconv.Itoa(o.Repeats), strconv.FormatFloat(o.Microseconds, 'f', 2, 64),
	}})
}

// ReadSamples reads up to 2^20 rows that a SampleWriter wrote.
func ReadSamples(r io.Reader) (all []Observation, err error) {
	rows := csv.NewReader(r)
	if header, err := rows.Read(); err != nil || !slices.Equal(header, sampleColumns) {
		return nil, fmt.Errorf("line 1: want the columns %v", sampleColumns)
	}
	for len(all) <= maxSamples {
		row, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return all, nil
		}
		if err != nil {
			return nil, err
		}
		o, err := parseSample(row)
		if err != nil {
			line, _ := rows.FieldPos(0)
			return nil, fmt.Errorf("line %d: %w", line, err)
		}
		all = append(all, o)
	}
	return nil, fmt.Errorf("more than %d samples", maxSamples)
}

func parseSample(row []string) (o Observation, _ error) {
	var errs [12]error
	c := &o.Choice
	o.Ranks, errs[0] = strconv.Atoi(row[0])
	o.MaxCTAs, errs[1] = strconv.Atoi(row[1])
	o.Collective, errs[2] = ParseCollective(row[2])
	o.Elements, errs[3] = ParseElements(row[3])
	o.Buffers, errs[4] = ParseBuffers(row[4])
	o.Bytes, errs[5] = strconv.ParseInt(row[5], 10, 64)
	c.Algorithm, errs[6] = parseAlgorithm(row[6])
	c.Protocol, errs[7] = parseProtocol(row[7])
	c.CTAs, errs[8] = strconv.Atoi(row[8])
	c.TileBytes, errs[9] = strconv.Atoi(row[9])
	o.Repeats, errs[10] = strconv.Atoi(row[10])
	o.Microseconds, errs[11] = strconv.ParseFloat(row[11], 64)
	if err := errors.Join(errs[:]...); err != nil {
		return o, err
	}
	return o, errors.Join(o.Check(), c.check(o.Collective, o.MaxCTAs))
}
