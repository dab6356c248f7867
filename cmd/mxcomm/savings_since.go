package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/internal/tool/savings"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

// tensorPair is a tensor of the new checkpoint, and its namesake in the old one, if it has one.
type tensorPair struct {
	old    *tensorfile.Tensor
	tensor tensorfile.Tensor
}

// runSince measures the change between two checkpoints.
func (f *savingsFlags) runSince(cmd *cobra.Command, paths []string) error {
	report, err := f.checkSince(cmd.Flags().Changed, paths)
	if err != nil {
		return err
	}
	old, err := tensorfile.Open(f.since)
	if err != nil {
		return fmt.Errorf("--since: %w", err)
	}
	defer old.Close()
	file, err := tensorfile.Open(paths[0])
	if err != nil {
		return err
	}
	defer file.Close()
	pairs, dropped, err := f.pair(old.Tensors(), file.Tensors())
	if err != nil {
		return err
	}
	if len(pairs) == 0 {
		return fmt.Errorf("%s holds no tensor", paths[0])
	}
	if len(dropped) > 0 {
		fmt.Fprintf(cmd.ErrOrStderr(), "%s: tensors that only this checkpoint has cost nothing: %d, such as %q\n", printable(f.since), len(dropped), dropped[0])
	}

	ctx := cmd.Context()
	stop := context.AfterFunc(ctx, func() { old.Close(); file.Close() }) // This ends a long unpacking.
	defer stop()
	if err := report.measure(ctx, pairs); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if f.json {
		return printJSON(cmd.OutOrStdout(), report)
	}
	return report.printTable(cmd.OutOrStdout())
}

// checkSince returns the empty report that the arguments ask for.
func (f *savingsFlags) checkSince(given func(flag string) bool, paths []string) (report *sinceReport, err error) {
	for _, flag := range []string{"codec", "max-error", "flat", "chart", "topology", "ranks", "ranks-per-host", "collective", "device"} {
		if given(flag) {
			return nil, fmt.Errorf("--%s does not go with --since, which takes only --tensor, --cast, --link and --json", flag)
		}
	}
	if f.since == "" {
		return nil, errors.New("--since needs the name of the old checkpoint")
	}
	if len(paths) != 1 {
		return nil, fmt.Errorf("--since compares two checkpoints, OLD and NEW, not %d; for a sharded one, give its index", 1+len(paths))
	}
	report = &sinceReport{Old: f.since, New: paths[0], cast: given("cast")}
	if report.cast && !slices.Contains([]string{"bfloat16", "bf16"}, strings.ToLower(strings.TrimSpace(f.cast))) {
		return nil, fmt.Errorf("--cast takes only bfloat16, not %q", f.cast)
	}
	if given("link") {
		if report.link, err = bitrate.Parse(f.link.rate); err != nil {
			return nil, fmt.Errorf("--link: %w", err)
		}
	}
	_, err = compress.Kernel() // Delta itself would pass over a wrong MXCOMM_KERNEL.
	return report, err
}

// pair matches the chosen tensors by name, and lists the chosen names that only the old checkpoint has.
func (f *savingsFlags) pair(old, tensors []tensorfile.Tensor) (pairs []tensorPair, dropped []string, err error) {
	// A tensor that is named after its file has another name in each checkpoint.
	alone := len(old) == 1 && len(tensors) == 1 && (old[0].Nameless || tensors[0].Nameless)
	left := map[string]*tensorfile.Tensor{}
	for i, t := range old {
		if alone {
			t.Name = tensors[0].Name
		}
		left[t.Name] = &old[i]
	}
	matched := make([]bool, len(f.tensors))
	for _, t := range tensors {
		if f.chooses(t, matched) {
			pairs = append(pairs, tensorPair{left[t.Name], t})
		}
		delete(left, t.Name)
	}
	err = f.checkMatched(matched)
	for _, t := range old {
		if left[t.Name] != nil && f.chooses(t, matched) {
			dropped = append(dropped, t.Name)
		}
	}
	return pairs, dropped, err
}

func (r *sinceReport) measure(ctx context.Context, pairs []tensorPair) error {
	var total, width int64
	for _, p := range pairs {
		total += p.tensor.Bytes
	}
	bar := newSavingsBar(total)
	defer func() { _ = bar.Finish() }()
	meter := savings.NewChangeMeter(r.cast, func(values int64) { _ = bar.Add64(values * width) })
	var sum savings.Change
	for _, p := range pairs {
		t := p.tensor
		width = t.Bytes / max(t.Len(), 1)
		change, whole, err := meter.Measure(ctx, p.old, t)
		if err != nil {
			return err
		}
		r.Tensors = append(r.Tensors, sinceTensor{t.Name, meter.SentType(t), t.Shape, whole, r.figures(change)})
		sum.Add(change)
	}
	r.Total = r.figures(sum)
	return nil
}
