package savings

import (
	"bytes"
	"cmp"
	"encoding/xml"
	"fmt"
	"image"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
)

// The picture's measures, in pixels.
const (
	chartWidth          = 800
	plotLeft, plotRight = 76, 776
	plotTop             = 72
	labelHeight         = 18
	letterWidth         = 8 // an upper bound for the labels' font, on average
)

// chart places results on two logarithmic axes.
type chart struct {
	bytes.Buffer
	bottom      int
	left, right float64 // log2 of encoded over stored bytes, at the plot's edges
	low, high   float64 // log10 of the error
}

// Chart draws relative error against bytes as SVG. The results are for the
// same values, of which there must be some.
func Chart(title string, results []Result) []byte {
	c := newChart(results)
	fmt.Fprintf(c, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="Helvetica, Arial, sans-serif" font-size="13" role="img">`+"\n",
		chartWidth, c.bottom+76)
	fmt.Fprintf(c, "<title>Error against bytes: %s</title>\n", escape(title))
	fmt.Fprintln(c, `<rect width="100%" height="100%" fill="#fff"/>`)
	c.text(24, 30, `font-size="18" font-weight="bold" fill="#1f2328"`, "Error against bytes, by codec")
	if utf8.RuneCountInString(title) > 100 {
		title = fmt.Sprintf("%.99s…", title)
	}
	c.text(24, 52, `fill="#59636e"`, title)
	c.axes(results)
	c.points(results)
	fmt.Fprintln(c, "</svg>")
	return c.Bytes()
}

func newChart(results []Result) *chart {
	c := &chart{bottom: plotTop + max(320, 28*len(results)), low: math.Inf(1), high: math.Inf(-1)}
	for _, r := range results {
		x := -math.Log2(r.Ratio())
		c.left, c.right = min(c.left, x), max(c.right, x)
		if r.RelError > 0 {
			c.low, c.high = min(c.low, math.Log10(r.RelError)), max(c.high, math.Log10(r.RelError))
		}
	}
	if c.low > c.high {
		c.low, c.high = -2, -1
	}
	c.left, c.right = math.Floor(c.left)-0.2, c.right+0.3
	c.low, c.high = math.Floor(c.low), max(c.high+0.4, math.Floor(c.low)+1)
	return c
}

func (c *chart) x(log2 float64) int {
	return plotLeft + int(math.Round((log2-c.left)/(c.right-c.left)*(plotRight-plotLeft)))
}

// y keeps a band at the bottom for no error at all, which has no logarithm.
func (c *chart) y(relError float64) int {
	if relError == 0 {
		return c.bottom
	}
	const band = 32
	return c.bottom - band - int(math.Round((math.Log10(relError)-c.low)/(c.high-c.low)*float64(c.bottom-band-plotTop)))
}

func (c *chart) axes(results []Result) {
	const grid, tick = `stroke="#e4e7eb"`, `fill="#59636e" text-anchor=`
	for e := c.low; e <= c.high; e += math.Ceil((c.high - c.low) / 10) {
		y := c.y(math.Pow(10, e))
		c.line(plotLeft, y, plotRight, y, grid)
		c.text(plotLeft-8, y+4, tick+`"end"`, Percent(math.Pow(10, e)))
	}
	c.line(plotLeft, c.bottom, plotRight, c.bottom, `stroke="#8c959f"`)
	c.text(plotLeft-8, c.bottom+4, tick+`"end"`, "exact")
	step := math.Ceil((c.right - c.left) / 8)
	for e := math.Ceil(c.left/step) * step; e <= c.right; e += step {
		style, share := grid, fmt.Sprintf("%g×", math.Exp2(e))
		if e == 0 {
			style, share = `stroke="#8c959f" stroke-dasharray="4 3"`, "as stored"
		} else if e < 0 {
			share = fmt.Sprintf("1/%g", math.Exp2(-e))
		}
		c.line(c.x(e), plotTop, c.x(e), c.bottom, style)
		c.text(c.x(e), c.bottom+22, tick+`"middle"`, humanize.BytesN(uint64(math.Round(math.Exp2(e)*float64(results[0].RawBytes))), 3))
		c.text(c.x(e), c.bottom+38, `font-size="11" `+tick+`"middle"`, share)
	}
	c.text((plotLeft+plotRight)/2, c.bottom+62, `fill="#1f2328" text-anchor="middle"`, "encoded bytes")
	c.text(-(plotTop+c.bottom)/2, 20, `fill="#1f2328" text-anchor="middle" transform="rotate(-90)"`, "relative error")
}

func (c *chart) points(results []Result) {
	// From the right, so that the rightmost of a cluster is labelled beside its point.
	results = slices.SortedStableFunc(slices.Values(results), func(a, b Result) int { return cmp.Compare(b.EncodedBytes, a.EncodedBytes) })
	var points []image.Point
	var taken []image.Rectangle
	for _, r := range results {
		p := image.Pt(c.x(-math.Log2(r.Ratio())), c.y(r.RelError))
		points, taken = append(points, p), append(taken, image.Rectangle{p, p}.Inset(-7))
	}
	for i, r := range results {
		label := fmt.Sprintf("%s: %.1f× smaller, %s", r.Codec, r.Ratio(), Percent(r.RelError))
		if r.Ratio() < 1 {
			label = fmt.Sprintf("%s: %.1f× larger, %s", r.Codec, 1/r.Ratio(), Percent(r.RelError))
		}
		if r.Lost > 0 {
			label += fmt.Sprintf(", %d made NaN or infinite", r.Lost)
		}
		color := "#57606a"
		if strings.HasPrefix(r.Codec, "mx4") {
			color = "#0b62d6"
		}
		p := points[i]
		box := c.place(p, letterWidth*utf8.RuneCountInString(label), taken)
		taken = append(taken, box)
		x, y, anchor := box.Min.X, box.Min.Y+labelHeight/2, "start"
		if x < p.X {
			x, anchor = box.Max.X, "end"
		}
		if y != p.Y {
			c.line(p.X, p.Y, x+3*cmp.Compare(p.X, x), y, fmt.Sprintf(`stroke=%q stroke-opacity="0.5"`, color))
		}
		fmt.Fprintf(c, `<circle cx="%d" cy="%d" r="5" fill=%q stroke="#fff"/>`+"\n", p.X, p.Y, color)
		c.text(x, y+4, fmt.Sprintf(`fill=%q text-anchor=%q stroke="#fff" stroke-width="4" stroke-linejoin="round" paint-order="stroke"`, color, anchor), label)
	}
}

// place finds the free spot for a label that is nearest to its point.
func (c *chart) place(p image.Point, width int, taken []image.Rectangle) image.Rectangle {
	const gap = 12
	plot := image.Rect(plotLeft, plotTop-labelHeight/2, chartWidth, c.bottom+labelHeight/2)
	at := func(dx, dy int) image.Rectangle {
		return image.Rect(0, -labelHeight/2, width, labelHeight/2).Add(p).Add(image.Pt(dx, dy))
	}
	for distance := 0; distance < plot.Dy(); distance += 2 {
		for _, box := range []image.Rectangle{at(gap, -distance), at(gap, distance), at(-gap-width, -distance), at(-gap-width, distance)} {
			if box.In(plot) && !slices.ContainsFunc(taken, box.Overlaps) {
				return box
			}
		}
	}
	return at(gap, 0)
}

func (c *chart) line(x1, y1, x2, y2 int, style string) {
	fmt.Fprintf(c, `<line x1="%d" y1="%d" x2="%d" y2="%d" %s/>`+"\n", x1, y1, x2, y2, style)
}

func (c *chart) text(x, y int, style, text string) {
	fmt.Fprintf(c, `<text x="%d" y="%d" %s>%s</text>`+"\n", x, y, style, escape(text))
}

// escape also replaces the characters that XML forbids.
func escape(text string) string {
	var escaped strings.Builder
	_ = xml.EscapeText(&escaped, []byte(text)) // a Builder cannot fail
	return escaped.String()
}

// Percent prints a share with three digits.
func Percent(share float64) string { return strconv.FormatFloat(100*share, 'g', 3, 64) + "%" }
