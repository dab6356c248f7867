package main

import (
	"bytes"
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/mxcomm/mxcomm/internal/tool/trial"
)

// trialReport is the JSON of a trial. Times are medians over the steps.
type trialReport struct {
	Ranks             int     `json:"ranks"`
	Domains           int     `json:"domains"`
	Steps             int     `json:"steps"`
	Kernel            string  `json:"kernel"`
	Route             string  `json:"route"`
	ForwardCodec      string  `json:"forward_codec"`
	BackwardCodec     string  `json:"backward_codec,omitempty"`
	RawBytes          int64   `json:"raw_bytes"`
	EncodedBytes      int64   `json:"encoded_bytes"`
	WireBytes         int64   `json:"wire_bytes"`
	BetweenBytes      int64   `json:"between_bytes"`
	InsideBytes       int64   `json:"inside_bytes"`
	StockBetweenBytes int64   `json:"stock_between_bytes"`
	ForwardRelError   float64 `json:"forward_rel_error"`
	BackwardRelError  float64 `json:"backward_rel_error"`
	NonFiniteValues   int64   `json:"non_finite_values"`
	WrongValues       int64   `json:"wrong_values"`
	ForwardSeconds    float64 `json:"forward_seconds"`
	BackwardSeconds   float64 `json:"backward_seconds"`
	StepSeconds       float64 `json:"step_seconds"`
}

func newTrialReport(s trial.Spec, r trial.Result) trialReport {
	return trialReport{
		Ranks: len(s.Layout.Dims), Domains: r.Domains, Steps: s.Steps, Kernel: r.Kernel, Route: r.Route,
		ForwardCodec: r.Forward.Codec, BackwardCodec: r.Backward.Codec,
		RawBytes: r.RawBytes, EncodedBytes: r.EncodedBytes, WireBytes: r.WireBytes,
		BetweenBytes: r.BetweenBytes, InsideBytes: r.InsideBytes(), StockBetweenBytes: r.StockBetweenBytes,
		ForwardRelError: r.Forward.RelError(), BackwardRelError: r.Backward.RelError(),
		NonFiniteValues: r.Forward.NonFinite + r.Backward.NonFinite, WrongValues: r.Wrong(),
		ForwardSeconds: r.Forward.Time.Seconds(), BackwardSeconds: r.Backward.Time.Seconds(), StepSeconds: r.Step.Seconds(),
	}
}

// report prints one rank's result or, with rank nil, all ranks'. Wrong values
// are an error.
func (f *runFlags) report(w io.Writer, r trial.Result, rank *int) (err error) {
	if f.json {
		err = printJSON(w, struct {
			Rank *int `json:"rank,omitempty"`
			trialReport
			ExtraMemory int64 `json:"extra_memory_bytes"`
		}{rank, newTrialReport(f.spec, r), r.ExtraMemory})
	} else {
		err = printTable(w, func(table *bytes.Buffer) { f.fillTable(table, r, rank) })
	}
	if err != nil {
		return err
	}
	return wrongValues(r.Wrong())
}

func wrongValues(count int64) error {
	if count > 0 {
		return fmt.Errorf("%d values are not what a round trip through the codec gives; do all ranks have the same input?", count)
	}
	return nil
}

func (f *runFlags) fillTable(table *bytes.Buffer, r trial.Result, rank *int) {
	if rank != nil {
		fmt.Fprintf(table, "rank %d of ", *rank)
	}
	fmt.Fprintf(table, "%d ranks, %d x %d values, %d steps, kernel %s%s\n\n",
		len(f.spec.Layout.Dims), f.rows, f.cols, f.spec.Steps, r.Kernel, over(r.Route))

	fmt.Fprintln(table, "sent to other ranks\tbytes\tagainst the wire")
	fmt.Fprintf(table, "on the wire\t%s\t\n", humanize.IBytes(uint64(r.WireBytes)))
	for _, baseline := range []struct {
		name  string
		bytes int64
	}{{"float32", r.RawBytes}, {"bf16", r.RawBytes / 2}} {
		fmt.Fprintf(table, "as %s\t%s\t%s\n", baseline.name, humanize.IBytes(uint64(baseline.bytes)), times(float64(baseline.bytes), float64(r.WireBytes)))
	}

	domainsTable(table, r)

	fmt.Fprintln(table, "\npass\tcodec\trelative error\twrong values\tmedian time")
	for i, pass := range []trial.Pass{r.Forward, r.Backward} {
		fmt.Fprintf(table, "%s\t%s\t%.4f\t%d\t%v\n", []string{"forward", "backward"}[i], pass.Codec, pass.RelError(), pass.Wrong, pass.Time.Round(time.Microsecond))
	}
	fmt.Fprintf(table, "step\t\t\t\t%v\n", r.Step.Round(time.Microsecond))
	if n := r.Forward.NonFinite + r.Backward.NonFinite; n > 0 {
		fmt.Fprintf(table, "\n%d values arrived as NaN or infinity, and are left out of the error\n", n)
	}
}

func over(route string) string { return textIf(route != "", ", over "+route) }

func domainsTable(table *bytes.Buffer, r trial.Result) {
	if r.Domains == 1 {
		fmt.Fprintln(table, "All ranks are in one domain, and so these bytes stayed inside it.")
		return
	}
	between, stock := float64(r.BetweenBytes), float64(r.StockBetweenBytes)
	fmt.Fprintf(table, "\n%d domains\tencoded bytes\tfewer than float32\tfewer than bf16\n", r.Domains)
	fmt.Fprintf(table, "between them\t%s\t%s\t%s\n", humanize.IBytes(uint64(r.BetweenBytes)), times(stock, between), times(stock/2, between))
	fmt.Fprintf(table, "inside them\t%s\n", humanize.IBytes(uint64(r.InsideBytes())))
}

// times formats a ratio, or a dash where there is none.
func times(a, b float64) string {
	if a == 0 || b == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2fx", a/b)
}
