// Package chart draws a benchmark's latency and bandwidth as SVG.
package chart

import (
	"fmt"
	"image/color"
	"io"
	"math"
	"slices"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/text"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/weft-gpu/weft/bench"
)

const (
	panelWidth, panelHeight vg.Length = 270, 250
	leastWidth              vg.Length = 480
	margin, lineHeight      vg.Length = 12, 13
	panelsAcross                      = 3
)

// Quantity is what a chart has on its vertical axis.
type Quantity string

// The quantities.
const (
	Latency   Quantity = "latency"
	Bandwidth Quantity = "bandwidth"
)

// Chart is one case, with a panel for each curve.
type Chart struct {
	Quantity   Quantity
	Conditions []string
	Curves     []bench.Curve
}

// All returns both charts of every case in a study.
func All(study bench.Study) (charts []Chart) {
	for curves := study.Curves; len(curves) > 0; {
		end := slices.IndexFunc(curves, func(c bench.Curve) bool { return c.Case != curves[0].Case })
		if end < 0 {
			end = len(curves)
		}
		charts = append(charts, Chart{Latency, study.Conditions, curves[:end]}, Chart{Bandwidth, study.Conditions, curves[:end]})
		curves = curves[end:]
	}
	return charts
}

// Name returns a part of a file's name, such as "allreduce-float-sum-latency".
func (c Chart) Name() string {
	return strings.ReplaceAll(c.Curves[0].String(), " ", "-") + "-" + string(c.Quantity)
}

// subject is a line in every panel. Colours are from Okabe and Ito's palette, and the marks differ too.
type subject struct {
	name   string
	time   func(bench.Point) float64
	colour color.Color
	mark   draw.GlyphDrawer
	dashes []vg.Length
}

func subjects() []subject {
	return []subject{
		{"Floor (no synchronisation)", func(p bench.Point) float64 { return p.Floor }, color.Gray{0x70}, nil, []vg.Length{4, 3}},
		{"NCCL, plain buffers", func(p bench.Point) float64 { return p.NCCLPlain }, color.RGBA{0xe6, 0x9f, 0x00, 0xff}, draw.PyramidGlyph{}, nil},
		{"NCCL, best set-up", func(p bench.Point) float64 { return p.NCCLBest }, color.RGBA{0xd5, 0x5e, 0x00, 0xff}, draw.BoxGlyph{}, nil},
		{"Weft", func(p bench.Point) float64 { return p.Weft }, color.RGBA{0x00, 0x72, 0xb2, 0xff}, draw.CircleGlyph{}, nil},
	}
}

func sans(size vg.Length) font.Font {
	return font.Font{Typeface: "Liberation", Variant: "Sans", Size: size}
}

func style(size vg.Length) text.Style {
	return text.Style{Color: color.Black, Font: sans(size), YAlign: draw.YTop, Handler: plot.DefaultTextHandler}
}

// WriteSVG draws the chart. Its panels share their axes.
func (c Chart) WriteSVG(out io.Writer) error {
	across := min(len(c.Curves), panelsAcross)
	down := (len(c.Curves) + across - 1) / across
	width := max(vg.Length(across)*panelWidth, leastWidth)
	notes := wrap(c.Conditions, style(9), width-2*margin)
	heading := margin + 20 + vg.Length(len(notes))*lineHeight
	height := heading + vg.Length(down)*panelHeight

	picture := vgsvg.New(width, height)
	canvas := draw.New(picture)
	canvas.SetColor(color.White) // a dark page would hide the text
	canvas.Fill(canvas.Path())
	title := map[Quantity]string{Latency: ": time per call (lower is better)", Bandwidth: ": bus bandwidth (higher is better)"}
	canvas.FillText(style(13), vg.Point{X: margin, Y: height - margin}, c.Curves[0].String()+title[c.Quantity])
	for i, note := range notes {
		canvas.FillText(style(9), vg.Point{X: margin, Y: height - margin - 20 - vg.Length(i)*lineHeight}, note)
	}

	panels, err := c.panels()
	if err != nil {
		return err
	}
	tiles := draw.Tiles{Rows: down, Cols: across, PadTop: heading + 4, PadLeft: margin, PadRight: margin, PadBottom: margin, PadX: margin, PadY: margin}
	for i, panel := range panels {
		panel.Draw(tiles.At(canvas, i%across, i/across))
	}
	var markup strings.Builder
	if _, err := picture.WriteTo(&markup); err != nil {
		return err
	}
	// The layout used Liberation Sans, whose widths Arial and Helvetica share. Without a fallback a browser takes a serif.
	_, err = io.WriteString(out, strings.ReplaceAll(markup.String(), "font-family:Liberation Sans;", "font-family:Liberation Sans,Arial,Helvetica,sans-serif;"))
	return err
}

func wrap(parts []string, s text.Style, width vg.Length) (lines []string) {
	for _, part := range parts {
		if last := len(lines) - 1; last >= 0 && s.Width(lines[last]+"; "+part) <= width {
			lines[last] += "; " + part
		} else {
			lines = append(lines, part)
		}
	}
	return lines
}

func (c Chart) panels() (panels []*plot.Plot, err error) {
	smallest, largest, low, high := math.Inf(1), 0.0, math.Inf(1), 0.0
	for _, curve := range c.Curves {
		p, err := c.panel(curve)
		if err != nil {
			return nil, err
		}
		smallest, largest, low, high = min(smallest, p.X.Min), max(largest, p.X.Max), min(low, p.Y.Min), max(high, p.Y.Max)
		panels = append(panels, p)
	}
	for _, p := range panels {
		p.X.Min, p.X.Max = smallest/1.3, largest*1.3
		p.Y.Min, p.Y.Max = 0, max(high, math.SmallestNonzeroFloat32)*1.05 // one rank has no bus traffic
		if c.Quantity == Latency {
			p.Y.Min, p.Y.Max = math.Pow(10, math.Floor(math.Log10(low))), high*1.5
		}
	}
	return panels, nil
}

func (c Chart) panel(curve bench.Curve) (*plot.Plot, error) {
	p := plot.New()
	p.Title.Text = fmt.Sprintf("%s, CTA budget %d", curve.Layout, curve.CTAs)
	p.X.Label.Text, p.X.Scale, p.X.Tick.Marker = "size", plot.LogScale{}, plot.TickerFunc(sizeTicks)
	p.Y.Label.Text = "GB/s"
	if c.Quantity == Latency {
		p.Y.Label.Text, p.Y.Scale, p.Y.Tick.Marker = "microseconds", plot.LogScale{}, plot.LogTicks{Prec: -1}
	}
	p.Title.TextStyle.Font = sans(10)
	for _, s := range []*text.Style{&p.X.Label.TextStyle, &p.Y.Label.TextStyle, &p.X.Tick.Label, &p.Y.Tick.Label, &p.Legend.TextStyle} {
		s.Font = sans(8)
	}
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs, p.Legend.Padding = true, true, 4, 2
	faint := draw.LineStyle{Color: color.Gray{0xe4}, Width: 0.5}
	p.Add(&plotter.Grid{Vertical: faint, Horizontal: faint})

	var legend []func()
	for _, s := range subjects() {
		values := c.values(curve, s)
		if len(values) == 0 {
			continue
		}
		line, marks, err := plotter.NewLinePoints(values)
		if err != nil {
			return nil, err
		}
		line.Color, line.Width, line.Dashes = s.colour, 1.2, s.dashes
		marks.GlyphStyle = draw.GlyphStyle{Color: s.colour, Radius: 1.8, Shape: s.mark}
		if s.mark == nil && len(values) == 1 {
			marks.Shape = draw.CrossGlyph{} // a line needs two points
		}
		p.Add(line, marks)
		legend = append(legend, func() { p.Legend.Add(s.name, line, marks) })
	}
	for _, add := range slices.Backward(legend) { // what is drawn on top is listed first
		add()
	}
	return p, nil
}

func (c Chart) values(curve bench.Curve, s subject) (values plotter.XYs) {
	for _, point := range curve.Points {
		value := s.time(point)
		if value == 0 {
			continue
		}
		if c.Quantity == Bandwidth {
			value = float64(point.Bytes) / value / 1e3 * curve.BusFactor
		}
		values = append(values, plotter.XY{X: float64(point.Bytes), Y: value})
	}
	return values
}

// sizeTicks marks the powers of two, and labels at most seven.
func sizeTicks(least, most float64) (ticks []plot.Tick) {
	first, last := max(int(math.Ceil(math.Log2(least))), 0), int(math.Log2(most))
	step := 10
	for _, smaller := range []int{5, 2, 1} {
		if (last-first)/smaller < 7 {
			step = smaller
		}
	}
	for power := first; power <= last; power++ {
		tick := plot.Tick{Value: math.Ldexp(1, power)}
		if power%step == 0 {
			tick.Label = fmt.Sprint(1<<(power%10), " ", []string{"B", "KiB", "MiB", "GiB", "TiB"}[power/10])
		}
		ticks = append(ticks, tick)
	}
	if len(ticks) == 0 { // a single size between two powers
		middle := math.Round(math.Sqrt(least * most))
		ticks = []plot.Tick{{Value: middle, Label: fmt.Sprintf("%.0f B", middle)}}
	}
	return ticks
}
