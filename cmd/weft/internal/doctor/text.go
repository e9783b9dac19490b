package doctor

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	// maxLineBytes bounds one piece of text from a driver or library. A compiler's log can be far longer.
	maxLineBytes = 4000
	// endLines is how many lines of each end of a worker's output are printed. The JSON has more.
	endLines = 5
	indent   = "           "
)

// escape makes untrusted text one line of printable characters.
func escape(text string) string {
	var line strings.Builder
	for at := 0; at < len(text); {
		if at >= maxLineBytes {
			return line.String() + "..."
		}
		c, size := utf8.DecodeRuneInString(text[at:])
		if piece := text[at : at+size]; unicode.IsPrint(c) && c != utf8.RuneError {
			line.WriteString(piece)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteToASCII(piece), `"`))
		}
		at += size
	}
	return line.String()
}

func escapeAll(lines []string) (escaped []string) {
	for _, line := range lines {
		escaped = append(escaped, escape(line))
	}
	return escaped
}

func (c Check) escaped() Check {
	c.Name, c.Summary, c.Fix, c.During = escape(c.Name), escape(c.Summary), escape(c.Fix), escape(c.During)
	c.Details = escapeAll(c.Details)
	return c
}

// printer writes a report as it grows. It keeps its first error.
type printer struct {
	out   io.Writer
	layer Layer
	err   error
}

func (p *printer) line(text string) {
	if p.err == nil {
		_, p.err = io.WriteString(p.out, strings.TrimRight(text, " ")+"\n")
	}
}

func (p *printer) header(r *Report) {
	p.line(fmt.Sprintf("weft %s, %s, kernel %s, on %s", r.Versions["weft"], r.Versions["go"], r.Versions["kernel"], r.Host))
	for _, name := range slices.Sorted(maps.Keys(r.Environment)) {
		p.line(name + "=" + r.Environment[name])
	}
}

func (p *printer) check(c Check) {
	if c.Layer != p.layer {
		p.layer = c.Layer
		p.line("\n" + string(c.Layer))
	}
	p.line(fmt.Sprintf("  %-7s  %s: %s", c.Status, c.Name, c.Summary))
	for _, detail := range c.Details {
		p.line(indent + "  " + detail)
	}
	if c.Fix != "" {
		p.line(indent + "Fix: " + c.Fix)
	}
}

func (p *printer) footer(r *Report) {
	for _, w := range r.Workers {
		if len(w.Output) == 0 {
			continue
		}
		p.line(fmt.Sprintf("\nA %s worker (%s) printed:", w.Role, w.Exit))
		for _, line := range bothEnds(w.Output) {
			p.line("  | " + line)
		}
	}
	p.line(fmt.Sprintf("\n%s: %d passed, %d warned, %d failed and %d unknown, in %.1f s",
		strings.ToUpper(string(r.Status)), r.Count(Pass), r.Count(Warn), r.Count(Fail), r.Count(Unknown), r.Seconds))
}

func bothEnds(lines []string) []string {
	if len(lines) <= 2*endLines+1 {
		return lines
	}
	return slices.Concat(lines[:endLines], []string{"..."}, lines[len(lines)-endLines:])
}
