package main

import (
	"encoding/json"
	"fmt"
	"io"
)

// sweepLine is one size and codec of bench exchange.
type sweepLine struct {
	Size    int     `json:"size"`
	Seconds float64 `json:"seconds"`
	AlgGBps float64 `json:"algbw_gbps"`
	BusGBps float64 `json:"busbw_gbps"`
	trialReport
}

func newSweepLine(size int, r trialReport) sweepLine {
	seconds := r.StepSeconds / 2
	speed := float64(size) / seconds / 1e9
	return sweepLine{size, seconds, speed, speed * float64(r.Ranks-1) / float64(r.Ranks), r}
}

func (l sweepLine) codec() string {
	if l.ForwardCodec == l.BackwardCodec {
		return l.ForwardCodec
	}
	return l.ForwardCodec + "/" + l.BackwardCodec
}

// sweepTable prints lines as they come, or at the end as JSON.
type sweepTable struct {
	w     io.Writer
	json  bool
	lines []sweepLine
}

// add takes the lines of one size.
func (t *sweepTable) add(lines []sweepLine) error {
	const columns = "%12v  %-14v %11v %8v %8v %10v %8v %8v %7v\n"
	first := t.lines == nil
	t.lines = append(t.lines, lines...)
	if t.json {
		return nil
	}
	text := ""
	if first {
		text = fmt.Sprintf("# %d ranks, kernel %s\n#", lines[0].Ranks, lines[0].Kernel) +
			fmt.Sprintf(columns, "size", "codec", "time", "algbw", "busbw", "vs float32", "vs bf16", "error", "#wrong")[1:] + "#" +
			fmt.Sprintf(columns, "(B)", "", "(us)", "(GB/s)", "(GB/s)", "", "", "", "")[1:]
	}
	seconds := map[string]float64{}
	for _, l := range lines {
		seconds[l.codec()] = l.Seconds
	}
	for _, l := range lines {
		text += fmt.Sprintf(columns, l.Size, l.codec(), fmt.Sprintf("%.1f", l.Seconds*1e6), fmt.Sprintf("%.3f", l.AlgGBps), fmt.Sprintf("%.3f", l.BusGBps),
			times(seconds["none"], l.Seconds), times(seconds["bf16"], l.Seconds), fmt.Sprintf("%.4f", max(l.ForwardRelError, l.BackwardRelError)), l.WrongValues)
	}
	_, err := io.WriteString(t.w, text)
	return err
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
	return wrongValues(wrong)
}
