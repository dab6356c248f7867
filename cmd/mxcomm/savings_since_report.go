package main

import (
	"bytes"
	"fmt"
	"io"

	"github.com/dustin/go-humanize"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/internal/tool/savings"
)

// sinceReport is what the change between two checkpoints costs.
type sinceReport struct {
	Old     string        `json:"old"`
	New     string        `json:"new"`
	Tensors []sinceTensor `json:"tensors"`
	Total   sinceFigures  `json:"total"`

	cast bool
	link bitrate.Rate // It is 0 without --link.
}

type sinceTensor struct {
	Name  string `json:"tensor"`
	DType string `json:"dtype"`
	Shape []int  `json:"shape"`
	Whole string `json:"sent_whole,omitempty"`
	sinceFigures
}

// sinceFigures leaves out each quotient that has no divisor.
type sinceFigures struct {
	savings.Change
	ChangedShare *float64 `json:"changed_share,omitempty"`
	BitsPerValue *float64 `json:"bits_per_value,omitempty"`
	Ratio        *float64 `json:"ratio,omitempty"`
	RawSeconds   *float64 `json:"raw_seconds,omitempty"`
	Seconds      *float64 `json:"seconds,omitempty"`
}

func (r *sinceReport) figures(c savings.Change) sinceFigures {
	over := func(a int64, b float64) *float64 {
		if b == 0 {
			return nil
		}
		return new(float64(a) / b)
	}
	return sinceFigures{
		Change: c, ChangedShare: over(c.Changed, float64(c.Compared)),
		BitsPerValue: over(8*c.EncodedBytes, float64(c.Values)), Ratio: over(c.RawBytes, float64(c.EncodedBytes)),
		RawSeconds: over(8*c.RawBytes, float64(r.link)), Seconds: over(8*c.EncodedBytes, float64(r.link)),
	}
}

func (r *sinceReport) printTable(w io.Writer) error {
	return printTable(w, func(table *bytes.Buffer) {
		fmt.Fprintf(table, "The change from %s to %s under delta", printable(r.Old), printable(r.New))
		if r.cast {
			fmt.Fprint(table, ", after a cast to bfloat16")
		}
		fmt.Fprint(table, "\ntensor\ttype\tchanged\tbits a value\traw bytes\tencoded bytes\tsmaller by")
		if r.link > 0 {
			fmt.Fprint(table, "\traw time\tencoded time")
		}
		fmt.Fprintln(table)
		whole := 0
		for _, t := range r.Tensors {
			if t.writeCells(table, printable(t.Name), t.DType); t.Whole != "" {
				fmt.Fprintf(table, "\tsent whole: %s", t.Whole)
				whole++
			}
			fmt.Fprintln(table)
		}
		if len(r.Tensors) > 1 {
			r.Total.writeCells(table, "all", "")
			fmt.Fprintln(table)
			if whole > 0 {
				fmt.Fprintf(table, "Sent whole, and left out of the share that changed: %d of %d tensors.\n", whole, len(r.Tensors))
			}
		}
		if r.link > 0 {
			fmt.Fprintf(table, "The times are those of the bytes alone at %s, without encoding and decoding.\n", r.link)
		}
	})
}

func (f sinceFigures) writeCells(table *bytes.Buffer, name, dtype string) {
	changed, bits := "-", "-"
	if f.ChangedShare != nil {
		changed = savings.Percent(*f.ChangedShare)
	}
	if f.BitsPerValue != nil {
		bits = fmt.Sprintf("%.3f", *f.BitsPerValue)
	}
	fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s", name, dtype, changed, bits,
		humanize.Comma(f.RawBytes), humanize.Comma(f.EncodedBytes), times(float64(f.RawBytes), float64(f.EncodedBytes)))
	if f.Seconds != nil {
		fmt.Fprintf(table, "\t%s\t%s", formatSeconds(*f.RawSeconds), formatSeconds(*f.Seconds))
	}
}
