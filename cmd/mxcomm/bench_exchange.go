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
	collective           trial.Collective
	min, max             byteSize
	factor, steps, width int
	codecs               []string
}

func init() {
	f := benchExchangeFlags{min: 4 << 10, max: 64 << 20}
	cmd := &cobra.Command{
		Use:   "exchange",
		Short: "Time a collective over a sweep of sizes and codecs",
		Long: `Time pooled exchanges or reductions of Gaussian values over a sweep of sizes and
codecs, and check every value. Rank 0 prints the table.

  size      float32 bytes of one rank's whole tensor, its own piece included
  time      of one call, on the slowest rank: the median, or half a pooled step's
  algbw     size over time
  busbw     algbw times (ranks - 1) / ranks, and twice that for an all-reduce:
            what a float32 link would have to carry
  vs        the time of the codec none or bf16 over this one's
  #wrong    values that are not what a round trip through the codec gives; in a
            reduction, that are too far from the exact result, or not rank 0's

A job of several domains (hosts, or NVLink cliques) also shows, for one call:

  between   bytes that all ranks sent to other domains
  inside    bytes that they sent within their own
  vs stock  float32 bytes that a stock ring or all-to-all sends between the same
            domains, over ours; halve it for bf16`,
		Example: `  mxcomm bench exchange --local 2
  mxcomm bench exchange --local 4 --min 1MiB --max 1MiB --codec none,bf16,e4m3fn,mx4:8/mx4:16
  mxcomm lab --hosts 2 --ranks-per-host 4 -- mxcomm bench exchange --collective all-reduce --max 16MiB`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.add(cmd)
	flags := cmd.Flags()
	flags.Var(&f.collective, "collective", "pooled, all-reduce, reduce-scatter or all-gather")
	flags.Var(&f.min, "min", "smallest size")
	flags.Var(&f.max, "max", "largest size")
	flags.IntVar(&f.factor, "factor", 4, "ratio of one size to the last")
	flags.IntVar(&f.width, "width", 128, "columns of each rank in a pooled exchange")
	flags.IntVar(&f.steps, "steps", 0, "steps for each line (default: 5 to 200, by size)")
	flags.StringSliceVar(&f.codecs, "codec", []string{"none", "bf16", exchange.ForwardCodec + "/" + exchange.BackwardCodec},
		"codecs, each a name or, if pooled, FORWARD/BACKWARD; a reduction's default ends in "+exchange.BackwardCodec)
	benchCmd.AddCommand(cmd)
}

func codecPair(text string) (forward, backward string) {
	forward, backward, both := strings.Cut(text, "/")
	if !both {
		backward = forward
	}
	return forward, backward
}

// checkReduction refuses the flags of a pooled exchange, and sets the default codecs.
func (f *benchExchangeFlags) checkReduction(given func(flag string) bool) error {
	if f.collective == trial.Pooled {
		return nil
	}
	if !given("codec") {
		f.codecs = []string{"none", "bf16", exchange.BackwardCodec}
	}
	if given("width") {
		return fmt.Errorf("--width is for pooled exchanges: the tensor of %v is flat", f.collective)
	}
	for _, codec := range f.codecs {
		if strings.Contains(codec, "/") {
			return fmt.Errorf("--codec %s: %v has no backward pass, and takes one codec a line", codec, f.collective)
		}
	}
	return nil
}

func (f *benchExchangeFlags) run(cmd *cobra.Command) error {
	if f.min > f.max && !cmd.Flags().Changed("max") {
		f.max = f.min
	} else if !cmd.Flags().Changed("min") {
		f.min = min(f.min, f.max)
	}
	err := cmp.Or(f.check(cmd), f.checkReduction(cmd.Flags().Changed), checkMemory(float64(f.max)*float64(max(1, f.local))))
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
	table := &sweepTable{w: cmd.OutOrStdout(), json: f.json, collective: f.collective}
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
			Collective: f.collective,
			Layout:     all2all.Layout{Batch: slices.Repeat([]int{each / width}, ranks), Dims: slices.Repeat([]int{width}, ranks)},
			Steps:      cmp.Or(f.steps, min(200, max(5, 64<<20/size))),
		}
		if f.collective != trial.Pooled {
			spec.Layout = trial.Shards(ranks, each)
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
			lines = append(lines, newSweepLine(f.collective, 4*len(tensors.Columns), newTrialReport(spec, total)))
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
