package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/atomicfile"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/tool/savings"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

const maxSavingsCodecs = 32 // each holds up to 2 MiB of buffers

type savingsFlags struct {
	codecs, tensors []string
	chart, maxError string
	flat, json      bool
	link            savingsLinkFlags
	since, cast     string
}

// savingsInput is a file and the tensors chosen from it.
type savingsInput struct {
	path    string
	file    *tensorfile.File
	tensors []tensorfile.Tensor
}

func init() {
	var f savingsFlags
	cmd := &cobra.Command{
		Use:   "savings [flags] FILE...",
		Short: "Show what each codec would save and lose on your tensors",
		Long: `Encode and decode every floating-point tensor of .npy, .npz, .safetensors and
.f32 files, or of the shards that a model.safetensors.index.json names. Report
bytes, relative and worst error, and values flushed to zero or made infinite.
As in an exchange, each row (the last dimension) is filled to whole groups, and
values come back in the tensor's own type.

With --link or --topology it also predicts the time of a collective on the tensor,
and the link speed above which a codec stops paying. Only bytes between hosts
count, and the baseline of a reduction is a stock ring between the same hosts.

With --since OLD it measures the lossless codec delta instead: what the change from
the checkpoint OLD to FILE costs to send. Tensors are matched by name.`,
		Example: `  mxcomm savings embeddings.npy
  mxcomm savings --max-error 5% model.safetensors
  mxcomm savings --link 100Gbit --ranks 16 --chart savings.svg traffic/*.rank0.*
  mxcomm savings --link 400Gbit --collective all-reduce --ranks 64 --ranks-per-host 8 grads.npy
  mxcomm savings --json --codec mx4:8,mx4:16 --tensor '*.weight' model.safetensors
  mxcomm savings --since step100.safetensors --cast bfloat16 --link 10Gbit step101.safetensors`,
		Args: func(cmd *cobra.Command, paths []string) error {
			if cmd.Flags().Changed("since") && len(paths) == 0 {
				return errors.New("--since compares two checkpoints, OLD and NEW, and NEW is missing")
			}
			return cobra.MinimumNArgs(1)(cmd, paths)
		},
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringSliceVar(&f.codecs, "codec", []string{
		"bf16", "int8:32", "e4m3fn:32", "e5m2:32", "mx4:8", "mx4:16", "mx4:32",
		"rot8", "rot6", "rot5", "rot4", "rot3", "rot2",
	}, "codecs to try")
	flags.StringVar(&f.maxError, "max-error", "", "name the smallest codec within this relative `error`, such as 0.05 or 5%, for each tensor")
	flags.StringArrayVar(&f.tensors, "tensor", nil, "only the tensors with this name or `pattern`; may be repeated")
	flags.BoolVar(&f.flat, "flat", false, "take each tensor as one row, as encode and the reductions do")
	flags.StringVar(&f.chart, "chart", "", "draw error against bytes in `FILE.svg`")
	flags.BoolVar(&f.json, "json", false, "print one JSON value")
	flags.StringVar(&f.since, "since", "", "measure the change from the checkpoint `OLD` to FILE under the codec delta")
	flags.StringVar(&f.cast, "cast", "", "with --since, first round both checkpoints to this `type`: bfloat16")
	f.link.register(cmd)
	rootCmd.AddCommand(cmd)
}

func (f *savingsFlags) run(cmd *cobra.Command, paths []string) error {
	if cmd.Flags().Changed("since") {
		return f.runSince(cmd, paths)
	}
	if cmd.Flags().Changed("cast") {
		return errors.New("--cast needs --since")
	}
	ctx := cmd.Context()
	link, err := f.link.resolve(cmd)
	if err != nil {
		return err
	}
	f.flat = f.flat || link != nil && link.reduces()
	if link != nil && len(link.listed) > 0 && !cmd.Flags().Changed("codec") {
		f.codecs = link.listed
	}
	codecs, err := parseSavingsCodecs(f.codecs)
	if err != nil {
		return err
	}
	report := savingsReport{link: link, totals: make([]savings.Result, len(codecs))}
	if cmd.Flags().Changed("max-error") {
		limit, err := plan.ParseMaxError(f.maxError)
		if err != nil {
			return fmt.Errorf("--max-error: %w", err)
		}
		report.maxError = &limit
	}
	inputs, err := f.open(paths, cmd.ErrOrStderr())
	for _, input := range inputs {
		defer input.file.Close()
	}
	if err != nil {
		return err
	}
	var chart *atomicfile.File
	if f.chart != "" {
		if !strings.EqualFold(filepath.Ext(f.chart), ".svg") {
			return fmt.Errorf("--chart %s: the name must end in .svg", f.chart)
		}
		var read []string
		for _, input := range inputs {
			read = append(read, input.file.Paths()...)
		}
		if chart, err = atomicfile.Replace(f.chart, read...); err != nil {
			return err
		}
		defer func() { _ = chart.Cleanup() }()
	}
	if link != nil {
		if err := link.timeCodecs(ctx, codecs); err != nil {
			return err
		}
	}

	if err := f.measure(ctx, &report, inputs, codecs); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if chart != nil {
		if report.totals[0].Values == 0 {
			return errors.New("--chart: the tensors are empty")
		}
		if _, err := chart.Write(savings.Chart(report.title(), report.totals)); err != nil {
			return err
		}
		if err := chart.CloseAtomicallyReplace(); err != nil {
			return err
		}
	}
	if f.json {
		return report.printJSON(cmd.OutOrStdout())
	}
	return report.printTables(cmd.OutOrStdout())
}

func parseSavingsCodecs(names []string) ([]compress.Codec, error) {
	if len(names) == 0 || len(names) > maxSavingsCodecs {
		return nil, fmt.Errorf("--codec takes 1 to %d codecs, not %d", maxSavingsCodecs, len(names))
	}
	var codecs []compress.Codec
	for _, name := range names {
		c, err := compress.Parse(name)
		if err != nil {
			return nil, err
		}
		if !slices.Contains(codecs, c) {
			codecs = append(codecs, c)
		}
	}
	return codecs, nil
}

// open checks every file before any is measured. The caller closes the inputs,
// after an error too.
func (f *savingsFlags) open(paths []string, log io.Writer) (inputs []savingsInput, err error) {
	matched := make([]bool, len(f.tensors))
	for _, path := range paths {
		file, err := tensorfile.Open(path)
		if err != nil {
			return inputs, err
		}
		input := savingsInput{path: path, file: file}
		for _, t := range file.Tensors() {
			if chosen := f.chooses(t, matched); chosen && t.Unreadable != nil {
				fmt.Fprintf(log, "%s: skipping tensor %q: %v\n", printable(path), t.Name, t.Unreadable)
			} else if chosen {
				input.tensors = append(input.tensors, t)
			}
		}
		inputs = append(inputs, input)
	}
	if err := f.checkMatched(matched); err != nil {
		return inputs, err
	}
	if !slices.ContainsFunc(inputs, func(input savingsInput) bool { return len(input.tensors) > 0 }) {
		return inputs, errors.New("there is no floating-point tensor to measure")
	}
	return inputs, nil
}

// chooses reports whether --tensor lets a tensor in, and notes in matched the patterns that do.
func (f *savingsFlags) chooses(t tensorfile.Tensor, matched []bool) bool {
	chosen := len(f.tensors) == 0
	for i, pattern := range f.tensors {
		if matchTensor(pattern, t.Name) {
			chosen, matched[i] = true, true
		}
	}
	return chosen
}

func (f *savingsFlags) checkMatched(matched []bool) error {
	if i := slices.Index(matched, false); i >= 0 {
		return fmt.Errorf("--tensor %q matches no tensor; leave it out to see their names", f.tensors[i])
	}
	return nil
}

// matchTensor is path.Match for names, in which a slash is nothing special.
func matchTensor(pattern, name string) bool {
	plain := strings.NewReplacer("/", "\x00")
	match, _ := path.Match(plain.Replace(pattern), plain.Replace(name)) // a bad pattern may still be a name
	return match || pattern == name
}

// jobType is the type in which a job would hold the tensor.
func jobType(t tensorfile.Tensor) compress.DType {
	switch t.DType {
	case "float16":
		return compress.Float16
	case "bfloat16":
		return compress.BFloat16
	}
	return compress.Float32
}

// newSavingsBar counts bytes on standard error, if that is a terminal.
func newSavingsBar(total int64) *progressbar.ProgressBar {
	return progressbar.NewOptions64(max(total, 1),
		progressbar.OptionSetWriter(os.Stderr), progressbar.OptionSetVisibility(term.IsTerminal(int(os.Stderr.Fd()))),
		progressbar.OptionShowBytes(true), progressbar.OptionShowCount(), progressbar.OptionSetWidth(20),
		progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
}

func (f *savingsFlags) measure(ctx context.Context, report *savingsReport, inputs []savingsInput, codecs []compress.Codec) error {
	var total, width int64
	for _, input := range inputs {
		for _, t := range input.tensors {
			total += t.Bytes
		}
	}
	bar := newSavingsBar(total)
	// A terminal that cannot show the bar is no reason to stop.
	defer func() { _ = bar.Finish() }()
	meter := savings.NewMeter(codecs, func(values int64) { _ = bar.Add64(values * width) })

	for _, input := range inputs {
		stop := context.AfterFunc(ctx, func() { input.file.Close() }) // ends a long unpacking
		defer stop()
		for _, t := range input.tensors {
			matrix := savings.Matrix{Source: t, Rows: 1, Cols: t.Len(), Bytes: t.Bytes, DType: jobType(t)}
			if !f.flat && len(t.Shape) > 1 && t.Len() > 0 {
				matrix.Cols = int64(t.Shape[len(t.Shape)-1])
				matrix.Rows = t.Len() / matrix.Cols
			}
			width = t.Bytes / max(t.Len(), 1)
			results, err := meter.Measure(ctx, matrix)
			if err != nil {
				return err
			}
			report.add(input.path, t, results)
		}
		input.file.Close() // frees its scratch space
	}
	return nil
}
