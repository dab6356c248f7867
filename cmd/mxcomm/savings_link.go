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
	rate, topology, device, collective string
	ranks, perHost                     int
}

// savingsLink is what a prediction needs besides the tensors.
type savingsLink struct {
	savings.Link
	job savings.Job
	// domains is set where the link joins domains, whose bytes can be told apart.
	domains bool
	class   topology.Class // if the rate is a topology file's
	device  string
	listed  []string             // codecs whose speed the topology file gives
	work    map[string]codecWork // by canonical name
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
	flags.IntVar(&f.perHost, "ranks-per-host", 0, "ranks in a host or NVLink domain, whose bytes to each other stay off the link (default: the topology's, or 1)")
	flags.StringVar(&f.collective, "collective", string(savings.AllToAll), "predict an all-to-all, all-reduce, reduce-scatter or all-gather")
	flags.StringVar(&f.device, "device", "cpu", "time the codecs on this machine's cpu, cuda or hip")
}

// resolve returns nil if no prediction is asked for. A flag overrides the topology file.
func (f *savingsLinkFlags) resolve(cmd *cobra.Command) (*savingsLink, error) {
	given := cmd.Flags().Changed
	if !given("link") && !given("topology") {
		if slices.ContainsFunc([]string{"ranks", "ranks-per-host", "collective", "device"}, given) {
			return nil, errors.New("--ranks, --ranks-per-host, --collective and --device need --link or --topology")
		}
		return nil, nil
	}
	link := &savingsLink{device: strings.ToLower(strings.TrimSpace(f.device)), work: map[string]codecWork{}}
	if codecBenchDevices[link.device] == nil {
		return nil, fmt.Errorf("--device %q is not one of %v", f.device, slices.Sorted(maps.Keys(codecBenchDevices)))
	}
	var file *topology.Job
	var err error
	if given("topology") {
		if file, err = topology.Load(f.topology); err != nil {
			return nil, err
		}
	}
	if link.job, err = f.job(given, file); err != nil {
		return nil, err
	}
	link.Load = link.job.Load()
	link.domains = file == nil || given("ranks-per-host") || len(domainSizes(file)) > 1
	if given("link") {
		if link.Rate, err = bitrate.Parse(f.rate); err != nil {
			return nil, fmt.Errorf("--link: %w", err)
		}
	} else if err := link.takeRate(file, given("ranks") || given("ranks-per-host")); err != nil {
		return nil, fmt.Errorf("%s: %w; give a speed with --link", f.topology, err)
	}
	if file != nil && !given("device") {
		if err := link.takeSpeeds(file); err != nil {
			return nil, fmt.Errorf("%s: %w", f.topology, err)
		}
	}
	return link, nil
}

func (l *savingsLink) reduces() bool { return l.job.Collective != savings.AllToAll }

// takeRate takes the slowest link. If reshaped, the ranks are not the file's.
func (l *savingsLink) takeRate(job *topology.Job, reshaped bool) error {
	slowest, err := job.Slowest()
	if err != nil {
		return err
	}
	if l.reduces() && len(domainSizes(job)) > 1 {
		slowest = slowestBetweenDomains(job)
	}
	l.Rate, l.Latency, l.class = bitrate.Rate(8*slowest.RankBandwidth()), slowest.Latency, slowest.Class
	if !l.reduces() && !reshaped {
		l.Load = savings.Plain(shareOn(job, slices.IndexFunc(job.Links, func(other topology.Link) bool {
			return other.RankBandwidth() == slowest.RankBandwidth()
		})))
	}
	return nil
}

func (l *savingsLink) takeSpeeds(job *topology.Job) error {
	for _, listed := range job.Codecs {
		if listed.Encode == 0 || listed.Decode == 0 {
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
	share := l.Share
	if l.reduces() {
		share = l.job.Foreign()
	}
	work, err := savings.LoopbackWork(ctx, codecs, share)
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
