package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/internal/tool/codecbench"
	"github.com/mxcomm/mxcomm/internal/tool/savings"
	"github.com/mxcomm/mxcomm/topology"
)

type savingsLinkFlags struct {
	rate, topology, device string
	ranks                  int
}

// savingsLink is what a prediction needs besides the tensors.
type savingsLink struct {
	savings.Link
	class  topology.Class // if the rate is a topology file's
	device string
	listed []string             // codecs whose speed the topology file gives
	work   map[string]codecWork // by canonical name
}

type codecWork struct {
	savings.Work
	source string
}

func (f *savingsLinkFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.rate, "link", "", "predict times for this `speed` from one rank to its peers, such as 100Gbit")
	flags.StringVar(&f.topology, "topology", "", "predict times for the slowest link in this `file` from \"mxcomm topology --json\"")
	flags.IntVar(&f.ranks, "ranks", 0, "ranks in the job, each of which keeps its own share (default: the topology's, or very many)")
	flags.StringVar(&f.device, "device", "cpu", "time the codecs on this machine's cpu, cuda or hip")
}

// resolve returns nil if no prediction is asked for. A flag overrides the topology file.
func (f *savingsLinkFlags) resolve(cmd *cobra.Command) (*savingsLink, error) {
	given := cmd.Flags().Changed
	if !given("link") && !given("topology") {
		if given("ranks") || given("device") {
			return nil, errors.New("--ranks and --device need --link or --topology")
		}
		return nil, nil
	}
	link := &savingsLink{Link: savings.Link{Share: 1}, device: strings.ToLower(strings.TrimSpace(f.device)), work: map[string]codecWork{}}
	if codecBenchDevices[link.device] == nil {
		return nil, fmt.Errorf("--device %q is not one of %v", f.device, slices.Sorted(maps.Keys(codecBenchDevices)))
	}
	if given("topology") {
		job, err := topology.Load(f.topology)
		if err != nil {
			return nil, err
		}
		if err := link.takeFrom(job, !given("link"), !given("device")); err != nil {
			return nil, fmt.Errorf("%s: %w", f.topology, err)
		}
	}
	if given("link") {
		var err error
		if link.Rate, err = bitrate.Parse(f.rate); err != nil {
			return nil, fmt.Errorf("--link: %w", err)
		}
	}
	if given("ranks") {
		if f.ranks < 2 {
			return nil, fmt.Errorf("--ranks is %d; an exchange takes at least 2", f.ranks)
		}
		link.Share = 1 - 1/float64(f.ranks)
	}
	return link, nil
}

func (l *savingsLink) takeFrom(job *topology.Job, rate, speeds bool) error {
	if len(job.Ranks) > 1 {
		l.Share = 1 - 1/float64(len(job.Ranks))
	}
	if rate {
		slowest, err := job.Slowest()
		if err != nil {
			return fmt.Errorf("%w; give a speed with --link", err)
		}
		l.Rate, l.Latency, l.class = bitrate.Rate(8*slowest.RankBandwidth()), slowest.Latency, slowest.Class
		l.Share = shareOn(job, slices.IndexFunc(job.Links, func(other topology.Link) bool {
			return other.RankBandwidth() == slowest.RankBandwidth()
		}))
	}
	for _, listed := range job.Codecs {
		if !speeds || listed.Encode == 0 || listed.Decode == 0 {
			continue
		}
		c, err := compress.Parse(listed.Name)
		if err != nil {
			return err
		}
		l.listed = append(l.listed, c.String())
		l.work[c.String()] = codecWork{savings.KernelWork(listed.Encode, listed.Decode), "kernels in the topology file"}
	}
	return nil
}

// shareOn is the most of an evenly split tensor that any rank sends over a link.
func shareOn(job *topology.Job, link int) float64 {
	most := 0
	for a := range job.Ranks {
		peers := 0
		for b := range job.Ranks {
			if job.Between(a, b) == link {
				peers++
			}
		}
		most = max(most, peers)
	}
	return float64(most) / float64(len(job.Ranks))
}

// timeCodecs measures the speeds that the topology file does not give.
func (l *savingsLink) timeCodecs(ctx context.Context, codecs []compress.Codec) error {
	codecs = slices.DeleteFunc(slices.Clone(codecs), func(c compress.Codec) bool { return slices.Contains(l.listed, c.String()) })
	if l.device != "cpu" {
		for _, c := range codecs {
			r, err := codecBenchDevices[l.device](ctx, c, codecbench.Shape{Values: 1 << 26}) // enough to keep a GPU busy
			if err != nil {
				return err
			}
			l.work[c.String()] = codecWork{savings.KernelWork(1e9*r.EncodeGBps, 1e9*r.DecodeGBps), "kernels here, " + r.Kernel}
		}
		return nil
	}
	kernel, err := compress.Kernel()
	if err != nil || len(codecs) == 0 {
		return err
	}
	work, err := savings.LoopbackWork(ctx, codecs, l.Share)
	if err != nil {
		return fmt.Errorf("timing an exchange on loopback: %w", err)
	}
	for i, c := range codecs {
		l.work[c.String()] = codecWork{work[i], "loopback here, " + kernel}
	}
	runtime.GC() // else the heap may grow to twice the exchange's tensors
	return nil
}

func (l *savingsLink) predict(r savings.Result, exchanges int) savings.Prediction {
	return l.Predict(r, l.work[r.Codec].Work, exchanges)
}
