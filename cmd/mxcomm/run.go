package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
	"github.com/mxcomm/mxcomm/internal/tool/trial"
)

// The shape of the Gaussian matrix: 128 MiB.
const defaultRows, defaultCols = 8192, 4096

// maxSteps bounds the times that a trial keeps.
const maxSteps = 10_000_000

type runFlags struct {
	jobFlags
	input, tensor, output string
	dims, batch           counts
	spec                  trial.Spec

	matrix     trial.Matrix
	rows, cols int
}

func init() {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run pooled forward and backward steps, and report bytes, error and time",
		Long: `Run pooled All2All steps on a [batch, dims] matrix. Forward sends each rank's
columns to the owners of the rows; backward sends the rank's rows of the same
matrix as the gradient. Every value that arrives is checked against a round trip
through the codec.

With --local the report has the totals of all ranks. Without it this process is
one rank of the job in RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and reports
its own figures.`,
		Example: `  mxcomm run --local 4
  mxcomm run --local 3 --dims 12,20,7 --batch 3,0,5
  mxcomm run --local 4 --input model.safetensors --tensor transformer.wte.weight`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.add(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.input, "input", "", "file with the matrix, its last axis the columns (default: 8192 x 4096 Gaussian values)")
	flags.StringVar(&f.tensor, "tensor", "", "tensor to take from --input")
	flags.StringVar(&f.output, "output", "", "with --local, save the forward result as .npy or .f32")
	flags.Var(&f.dims, "dims", "columns of each rank, such as 12,20,7 (default: even)")
	flags.Var(&f.batch, "batch", "rows of each rank, such as 3,0,5 (default: even)")
	flags.IntVar(&f.spec.Steps, "steps", 5, "steps to run")
	flags.StringVar(&f.spec.Forward, "forward", exchange.ForwardCodec, "forward codec, or auto")
	flags.StringVar(&f.spec.Backward, "backward", exchange.BackwardCodec, "backward codec, or auto")
	rootCmd.AddCommand(cmd)
}

func (f *runFlags) run(cmd *cobra.Command) error {
	if err := cmp.Or(f.check(cmd), plan.CheckName(f.spec.Forward), plan.CheckName(f.spec.Backward)); err != nil {
		return err
	}
	switch {
	case f.spec.Steps < 1 || f.spec.Steps > maxSteps:
		return fmt.Errorf("--steps is %d: it takes 1 to %d", f.spec.Steps, maxSteps)
	case f.output != "" && f.local == 0:
		return errors.New("--output needs --local, where one process sees every rank's result")
	case f.tensor != "" && f.input == "":
		return errors.New("--tensor needs --input")
	}
	if plan.ByJob(f.spec.Forward) || plan.ByJob(f.spec.Backward) {
		f.spec.Warmup = 1 // measuring the job is no part of a step
	}
	f.matrix, f.rows, f.cols = trial.Gaussian{}, f.batch.sumOr(defaultRows), f.dims.sumOr(defaultCols)
	if f.input != "" {
		file, err := tensorfile.Open(f.input)
		if err != nil {
			return err
		}
		defer file.Close()
		tensor, err := file.Pick(f.tensor)
		if err != nil {
			return err
		}
		if f.rows, f.cols, err = trial.Shape(tensor, f.dims); err != nil {
			return err
		}
		f.matrix = trial.Stored{Tensor: tensor, Cols: f.cols}
	}
	if f.launches() {
		return f.runLocal(cmd)
	}
	return f.asRank(cmd.Context(), func(ctx context.Context, g *all2all.Group, site trial.Site) error {
		return f.runRank(ctx, cmd, g, site)
	})
}

func (f *runFlags) runRank(ctx context.Context, cmd *cobra.Command, g *all2all.Group, site trial.Site) (err error) {
	if f.spec.Layout, err = trial.Split(g.Size(), f.rows, f.cols, f.batch, f.dims); err != nil {
		return err
	}
	l, rank := f.spec.Layout, g.Rank()
	if err := checkMemory(2 * (float64(f.rows)*float64(l.Dims[rank]) + float64(l.Batch[rank])*float64(f.cols))); err != nil {
		return err
	}
	tensors, err := trial.Load(f.matrix, l, rank)
	if err != nil {
		return err
	}
	result, err := trial.Run(ctx, g, site, f.spec, tensors)
	if err != nil {
		return err
	}
	if f.local > 0 {
		return f.sendResults(result, tensors.Out)
	}
	return f.report(cmd.OutOrStdout(), result, &rank)
}

// counts is a flag with a number for each rank.
type counts []int

func (c *counts) Type() string { return "list" }

func (c *counts) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint([]int(*c)), "[]"), " ", ",")
}

// Set takes a list as it is typed or pasted: 12,20 or "[12, 20]".
func (c *counts) Set(text string) error {
	*c = nil
	for field := range strings.SplitSeq(strings.Trim(text, "[](), \t\r\n"), ",") {
		n, err := strconv.ParseUint(strings.TrimSpace(field), 10, 40)
		if err != nil {
			return fmt.Errorf("%q is not a whole number from 0 to 2^40; give one for each rank, with commas between", field)
		}
		*c = append(*c, int(n))
	}
	return nil
}

func (c counts) sumOr(fallback int) int {
	if c == nil {
		return fallback
	}
	return trial.Sum(c)
}
