package main

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/internal/tool/savings"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

type savingsReport struct {
	tensors  []tensorSavings
	totals   []savings.Result // one for each codec
	link     *savingsLink     // nil without a prediction
	maxError *float64         // nil without --max-error
}

type tensorSavings struct {
	path    string
	tensor  tensorfile.Tensor
	results []savings.Result
}

func (r *savingsReport) add(path string, t tensorfile.Tensor, results []savings.Result) {
	r.tensors = append(r.tensors, tensorSavings{path, t, results})
	for i, result := range results {
		r.totals[i].Add(result)
	}
}

func (r *savingsReport) printJSON(w io.Writer) error {
	type row struct {
		File   string `json:"file"`
		Tensor string `json:"tensor"`
		DType  string `json:"dtype"`
		Shape  []int  `json:"shape"`
		savings.Result
		*savings.Prediction
		*savings.Traffic
		Smallest *bool `json:"smallest_within_max_error,omitempty"`
	}
	rows := make([]row, 0, len(r.tensors)*len(r.totals))
	for _, t := range r.tensors {
		for _, result := range t.results {
			row := row{File: t.path, Tensor: t.tensor.Name, DType: t.tensor.DType, Shape: t.tensor.Shape, Result: result}
			if r.link != nil {
				row.Prediction = new(r.link.predict(result, 1))
			}
			if r.link != nil && r.link.domains {
				row.Traffic = new(r.link.job.Traffic(result))
			}
			if r.maxError != nil {
				best, ok := savings.Smallest(t.results, *r.maxError)
				row.Smallest = new(ok && best.Codec == result.Codec)
			}
			rows = append(rows, row)
		}
	}
	return printJSON(w, rows)
}

func (r *savingsReport) printTables(w io.Writer) error {
	return printTable(w, func(table *bytes.Buffer) {
		for _, t := range r.tensors {
			resultsTable(table, t.heading(t.path), t.results)
		}
		if len(r.tensors) > 1 {
			resultsTable(table, r.title(), r.totals)
		}
		if r.maxError != nil {
			r.smallestTable(table)
		}
		if r.link != nil && r.totals[0].Values > 0 {
			if r.link.domains && (r.link.reduces() || r.link.job.PerDomain > 1) {
				r.trafficTable(table)
			}
			r.linkTable(table)
		}
	})
}

func (t tensorSavings) heading(path string) string {
	shape := strings.ReplaceAll(fmt.Sprint(t.tensor.Shape), " ", ", ")
	return fmt.Sprintf("%s in %s: %s %s", printable(t.tensor.Name), printable(path), t.tensor.DType, shape)
}

func (r *savingsReport) title() string {
	if len(r.tensors) == 1 {
		return r.tensors[0].heading(filepath.Base(r.tensors[0].path))
	}
	return fmt.Sprintf("All %d tensors", len(r.tensors))
}

func resultsTable(table *bytes.Buffer, heading string, results []savings.Result) {
	if table.Len() > 0 {
		fmt.Fprintln(table)
	}
	first := results[0]
	if first.Values == 0 {
		fmt.Fprintf(table, "%s, empty\n", heading)
		return
	}
	fmt.Fprintf(table, "%s, %s bytes as stored\n", heading, humanize.Comma(first.RawBytes))
	fmt.Fprintln(table, "codec\tbytes\tsmaller by\trelative error\tworst error\tflushed to zero")
	for _, r := range results {
		fmt.Fprintf(table, "%s\t%s\t%.2fx\t%s\t%.3g\t%s (%s)", r.Codec, humanize.Comma(r.EncodedBytes), r.Ratio(),
			savings.Percent(r.RelError), r.MaxError, humanize.Comma(r.Flushed), savings.Percent(float64(r.Flushed)/float64(r.Values)))
		if r.Lost > 0 {
			fmt.Fprintf(table, "\t%s made NaN or infinite, and left out of the errors", humanize.Comma(r.Lost))
		}
		fmt.Fprintln(table)
	}
	if first.NonFinite > 0 {
		fmt.Fprintf(table, "NaN or infinite as stored, and left out of the errors: %s\n", humanize.Comma(first.NonFinite))
	}
}

func (r *savingsReport) smallestTable(table *bytes.Buffer) {
	fmt.Fprintf(table, "\nThe smallest codec with a relative error of at most %s\n", savings.Percent(*r.maxError))
	fmt.Fprintln(table, "tensor\tcodec\tbytes\tsmaller by\trelative error")
	var total savings.Result
	row := func(name, codec string, result savings.Result) {
		fmt.Fprintf(table, "%s\t%s\t%s\t%.2fx\t%s\n", name, codec, humanize.Comma(result.EncodedBytes), result.Ratio(), savings.Percent(result.RelError))
	}
	for _, t := range r.tensors {
		if t.results[0].Values == 0 {
			continue
		}
		best, _ := savings.Smallest(t.results, *r.maxError)
		row(printable(t.tensor.Name), cmp.Or(best.Codec, "as stored"), best)
		total.Add(best)
	}
	if len(r.tensors) > 1 && total.Values > 0 {
		row("all", "", total)
	}
}

func (r *savingsReport) trafficTable(table *bytes.Buffer) {
	job := r.link.job
	fmt.Fprintf(table, "\nBytes that a rank sends in one %s, in domains of %d\n", job.Collective, job.PerDomain)
	fmt.Fprintln(table, "codec\tinside its domain\tto other domains\tfewer than stock float32\tfewer than stock bf16")
	for _, total := range r.totals {
		t := job.Traffic(total)
		stock, between := float64(t.StockBetween), float64(t.Between)
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", total.Codec, humanize.Comma(t.Inside), humanize.Comma(t.Between), times(stock, between), times(stock/2, between))
	}
}

func (r *savingsReport) linkTable(table *bytes.Buffer) {
	link := r.link.Rate.String()
	if r.link.class != "" {
		link += fmt.Sprintf(" (%s, the slowest link)", r.link.class)
	}
	crossing, baseline := fmt.Sprintf("which %s of each rank's values cross", savings.Percent(r.link.Share)), "With no codec"
	if r.link.reduces() {
		crossing, baseline = fmt.Sprintf("over which each rank sends %.3g times the tensor", r.link.Share), "In a stock ring"
	}
	fmt.Fprintf(table, "\nPredicted %s at %s, %s\n", r.link.job.Collective, link, crossing)
	fmt.Fprintln(table, "codec\ttime\tfaster than float32\tpays up to\tfaster than bf16\tpays up to\twithout the link")
	limit := func(breakEven bitrate.Rate) string {
		if breakEven == 0 {
			return "never"
		}
		return breakEven.String()
	}
	var p savings.Prediction
	for _, total := range r.totals {
		p = r.link.predict(total, len(r.tensors))
		work := r.link.work[total.Codec]
		fmt.Fprintf(table, "%s\t%s\t%.2fx\t%s\t%.2fx\t%s\t%.1f GB/s (%s)\n", total.Codec, formatSeconds(p.Seconds),
			p.Float32Seconds/p.Seconds, limit(p.Float32BreakEven), p.BF16Seconds/p.Seconds, limit(p.BF16BreakEven),
			work.Speed/1e9, work.source)
	}
	fmt.Fprintf(table, "%s, float32 takes %s and bf16 %s.\n", baseline, formatSeconds(p.Float32Seconds), formatSeconds(p.BF16Seconds))
}

func formatSeconds(s float64) string {
	if s >= 100 {
		return fmt.Sprintf("%.0f s", s)
	}
	value, prefix := humanize.ComputeSI(s)
	return fmt.Sprintf("%.4g %ss", value, prefix)
}

// printable quotes a name that could break a table or steer the terminal.
func printable(name string) string {
	if name == "" || !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsGraphic(r) }) {
		return strconv.Quote(name)
	}
	return name
}
