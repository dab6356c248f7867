package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/tool/launch"
	"github.com/mxcomm/mxcomm/internal/tool/trial"
)

type benchExchangeFlags struct {
	jobFlags
	min, max             byteSize
	factor, steps, width int
	codecs               []string
}

func init() {
	f := benchExchangeFlags{min: 4 << 10, max: 64 << 20}
	cmd := &cobra.Command{
		Use:   "exchange",
		Short: "Time pooled exchanges over a sweep of sizes and codecs",
		Long: `Time pooled exchanges of Gaussian values over a sweep of sizes and codecs, and
check every value. Rank 0 prints the table.

  size    float32 bytes of one rank's tensor, its own piece included
  time    of one exchange: half the median step, on the slowest rank
  algbw   size over time
  busbw   algbw times (ranks - 1) / ranks: what a float32 link would have to carry
  vs      the time of the codec none or bf16 over this one's
  #wrong  values that are not what a round trip through the codec gives`,
		Example: `  mxcomm bench exchange --local 2
  mxcomm bench exchange --local 4 --min 1MiB --max 1MiB --codec none,bf16,e4m3fn,mx4:8/mx4:16`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.add(cmd)
	flags := cmd.Flags()
	flags.Var(&f.min, "min", "smallest size")
	flags.Var(&f.max, "max", "largest size")
	flags.IntVar(&f.factor, "factor", 4, "ratio of one size to the last")
	flags.IntVar(&f.width, "width", 128, "columns of each rank")
	flags.IntVar(&f.steps, "steps", 0, "steps for each line (default: 5 to 200, by size)")
	flags.StringSliceVar(&f.codecs, "codec", []string{"none", "bf16", exchange.ForwardCodec + "/" + exchange.BackwardCodec},
		"codecs, each a name or FORWARD/BACKWARD")
	benchCmd.AddCommand(cmd)
}

func codecPair(text string) (forward, backward string) {
	forward, backward, both := strings.Cut(text, "/")
	if !both {
		backward = forward
	}
	return forward, backward
}

func (f *benchExchangeFlags) run(cmd *cobra.Command) error {
	if f.min > f.max && !cmd.Flags().Changed("max") {
		f.max = f.min
	} else if !cmd.Flags().Changed("min") {
		f.min = min(f.min, f.max)
	}
	err := cmp.Or(f.check(cmd), checkMemory(float64(f.max)*float64(max(1, f.local))))
	for _, pair := range f.codecs {
		forward, backward := codecPair(pair)
		err = cmp.Or(err, plan.CheckName(forward), plan.CheckName(backward))
	}
	switch {
	case err != nil:
		return err
	case len(f.codecs) == 0:
		return errors.New("--codec names no codec")
	case f.min < 4 || f.min > f.max:
		return fmt.Errorf("--min %v and --max %v leave no size to run", &f.min, &f.max)
	case f.factor < 2 || f.factor > 1<<20 || f.width < 1 || f.steps < 0 || f.steps > maxSteps:
		return fmt.Errorf("--factor takes 2 to 2^20, --width 1 or more, and --steps 1 to %d", maxSteps)
	}
	table := &sweepTable{w: cmd.OutOrStdout(), json: f.json}
	if f.launches() {
		err = f.launch(cmd, func(_ int, pipe io.Reader) error { return table.addFrom(pipe) })
	} else {
		err = f.asRank(cmd.Context(), func(ctx context.Context, g *all2all.Group, site trial.Site) error {
			emit := table.add
			if g.Rank() != 0 {
				emit = func([]sweepLine) error { return nil }
			} else if f.local > 0 {
				pipe := json.NewEncoder(launch.Results())
				emit = func(lines []sweepLine) error { return pipe.Encode(lines) }
			}
			return f.sweep(ctx, g, site, emit)
		})
	}
	if err != nil {
		return err
	}
	return table.finish()
}

// sweep gives emit the lines of each size, as all ranks' totals.
func (f *benchExchangeFlags) sweep(ctx context.Context, g *all2all.Group, site trial.Site, emit func([]sweepLine) error) error {
	ranks := g.Size()
	for size := int(f.min); size <= int(f.max); size *= f.factor {
		each := max(1, size/4/ranks) // values for one peer
		width := min(f.width, each)
		spec := trial.Spec{
			Layout: all2all.Layout{Batch: slices.Repeat([]int{each / width}, ranks), Dims: slices.Repeat([]int{width}, ranks)},
			Steps:  cmp.Or(f.steps, min(200, max(5, 64<<20/size))),
		}
		spec.Warmup = max(1, spec.Steps/10)
		tensors, err := trial.Load(trial.Gaussian{}, spec.Layout, g.Rank())
		if err != nil {
			return err
		}
		var lines []sweepLine
		for _, pair := range f.codecs {
			spec.Forward, spec.Backward = codecPair(pair)
			own, err := trial.Run(ctx, g, site, spec, tensors)
			if err != nil {
				return err
			}
			total, err := trial.Total(ctx, g, own)
			if err != nil {
				return err
			}
			lines = append(lines, newSweepLine(4*len(tensors.Columns), newTrialReport(spec, total)))
		}
		if err := emit(lines); err != nil {
			return err
		}
	}
	return nil
}

// byteSize is a flag such as 64MiB. A bare K, M or G is binary, as in nccl-tests.
type byteSize uint64

func (s *byteSize) Type() string   { return "size" }
func (s *byteSize) String() string { return humanize.IBytes(uint64(*s)) }

func (s *byteSize) Set(text string) error {
	if text = strings.ToUpper(strings.TrimSpace(text)); strings.TrimRight(text, "KMG") != text {
		text += "iB"
	}
	n, err := humanize.ParseBytes(text)
	if err != nil {
		return errors.New("want a size such as 4096, 4KiB or 64M")
	}
	*s = byteSize(n)
	return nil
}
