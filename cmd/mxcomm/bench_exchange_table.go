package main

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/mxcomm/mxcomm/internal/tool/trial"
)

// sweepLine is one size and codec of bench exchange.
type sweepLine struct {
	Collective string  `json:"collective"`
	Size       int     `json:"size"`
	Seconds    float64 `json:"seconds"`
	AlgGBps    float64 `json:"algbw_gbps"`
	BusGBps    float64 `json:"busbw_gbps"`
	trialReport
}

func newSweepLine(c trial.Collective, size int, r trialReport) sweepLine {
	seconds := r.StepSeconds / float64(c.Calls())
	speed := float64(size) / seconds / 1e9
	return sweepLine{c.String(), size, seconds, speed, speed * float64(c.Phases()*(r.Ranks-1)) / float64(r.Ranks), r}
}

func (l sweepLine) codec() string {
	if l.BackwardCodec == "" || l.BackwardCodec == l.ForwardCodec {
		return l.ForwardCodec
	}
	return l.ForwardCodec + "/" + l.BackwardCodec
}

// sweepTable prints lines as they come, or at the end as JSON.
type sweepTable struct {
	w          io.Writer
	json       bool
	collective trial.Collective
	lines      []sweepLine
}

// add takes the lines of one size.
func (t *sweepTable) add(lines []sweepLine) error {
	const columns = "%12v  %-14v %11v %8v %8v %10v %8v %8v %7v%s\n"
	first := t.lines == nil
	t.lines = append(t.lines, lines...)
	if t.json {
		return nil
	}
	domains := func(between, inside, stock any) string {
		if lines[0].Domains == 1 {
			return ""
		}
		return fmt.Sprintf(" %12v %12v %9v", between, inside, stock)
	}
	text := ""
	if first {
		text = t.title(lines[0]) + "\n#" +
			fmt.Sprintf(columns, "size", "codec", "time", "algbw", "busbw", "vs float32", "vs bf16", "error", "#wrong", domains("between", "inside", "vs stock"))[1:] + "#" +
			fmt.Sprintf(columns, "(B)", "", "(us)", "(GB/s)", "(GB/s)", "", "", "", "", domains("(B)", "(B)", ""))[1:]
	}
	seconds := map[string]float64{}
	for _, l := range lines {
		seconds[l.codec()] = l.Seconds
	}
	for _, l := range lines {
		calls := int64(l.Steps * t.collective.Calls())
		text += fmt.Sprintf(columns, l.Size, l.codec(), fmt.Sprintf("%.1f", l.Seconds*1e6), fmt.Sprintf("%.3f", l.AlgGBps), fmt.Sprintf("%.3f", l.BusGBps),
			times(seconds["none"], l.Seconds), times(seconds["bf16"], l.Seconds), fmt.Sprintf("%.4f", max(l.ForwardRelError, l.BackwardRelError)), l.WrongValues,
			domains(l.BetweenBytes/calls, l.InsideBytes/calls, times(float64(l.StockBetweenBytes), float64(l.BetweenBytes))))
	}
	_, err := io.WriteString(t.w, text)
	return err
}

func (t *sweepTable) title(l sweepLine) string {
	job := fmt.Sprintf("%d ranks", l.Ranks)
	if l.Domains > 1 {
		job += fmt.Sprintf(" in %d domains", l.Domains)
	}
	if t.collective != trial.Pooled {
		job = fmt.Sprintf("%v, %s", t.collective, job)
	}
	return fmt.Sprintf("# %s, kernel %s%s", job, l.Kernel, over(l.Route))
}

// addFrom takes the lines that a launched rank writes.
func (t *sweepTable) addFrom(pipe io.Reader) error {
	for decoder := json.NewDecoder(pipe); decoder.More(); {
		var lines []sweepLine
		if err := decoder.Decode(&lines); err != nil {
			return err
		}
		if err := t.add(lines); err != nil {
			return err
		}
	}
	return nil
}

// finish makes wrong values an error.
func (t *sweepTable) finish() error {
	if t.json && t.lines != nil {
		if err := printJSON(t.w, t.lines); err != nil {
			return err
		}
	}
	var wrong int64
	for _, l := range t.lines {
		wrong += l.WrongValues
	}
	if wrong > 0 && t.collective != trial.Pooled {
		return fmt.Errorf("%d values are further from the exact result than the codec explains, or differ between ranks", wrong)
	}
	return wrongValues(wrong)
}
