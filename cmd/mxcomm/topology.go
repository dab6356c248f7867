package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/discover"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/internal/tool/bitrate"
	"github.com/mxcomm/mxcomm/topology"
)

type topologyFlags struct {
	jobFlags
	dot, job, replan     bool
	maxError, link, part string
}

func init() {
	var f topologyFlags
	cmd := &cobra.Command{
		Use:   "topology [FILE...]",
		Short: "Show devices, links and the codec that auto picks for each link",
		Long: `Show devices, links and the codec that auto picks for each link.

With no argument it shows this host, with a rank on each visible GPU. Files that
--json wrote are shown in its place, merged if there are several; - is standard
input. With --job, every rank of a job runs the command, the links are measured,
and rank 0 prints; --local starts such a job on this host.`,
		Example: `  mxcomm topology
  mxcomm topology --local 4
  mxcomm lab --hosts 2 --rate 1gbit -- mxcomm topology --job
  mxcomm topology host1.json host2.json --link 400Gbit
  mxcomm topology --dot | dot -Tsvg > topology.svg`,
		RunE: f.run,
	}
	f.add(cmd)
	flags := cmd.Flags()
	flags.Lookup("json").Usage = "print a topology file"
	flags.Lookup("local").Usage = "measure a job of this many ranks on loopback"
	flags.BoolVar(&f.dot, "dot", false, "print a Graphviz graph")
	flags.BoolVar(&f.job, "job", false, "join a job as one of its ranks")
	flags.StringVar(&f.maxError, "max-error", "", "largest relative error to allow (default $MXCOMM_AUTO_MAX_ERROR, or 0.12)")
	flags.StringVar(&f.link, "link", "", "plan as if each rank had this much network bandwidth, such as 100Gbit")
	flags.BoolVar(&f.replan, "replan", false, "ignore the plans saved in the file")
	// For the Python package, which times codecs and links on its own process group.
	flags.StringVar(&f.part, "part", "", "print one rank on cpu, cuda:N or hip:N, with nothing timed")
	cobra.CheckErr(flags.MarkHidden("part"))
	cmd.MarkFlagsMutuallyExclusive("json", "dot")
	rootCmd.AddCommand(cmd)
}

func (f *topologyFlags) run(cmd *cobra.Command, files []string) error {
	out := cmd.OutOrStdout()
	if f.part != "" {
		return printPart(out, f.part)
	}
	limit, err := auto.MaxErrorFromEnv()
	if f.maxError != "" {
		limit, err = plan.ParseMaxError(f.maxError)
	}
	if err != nil {
		return err
	}
	job, err := f.find(cmd, files)
	if job == nil || err != nil {
		return err
	}
	insist := cmd.Flags().Changed("max-error")
	saved := func(p topology.Plan) bool { return p.MaxError == limit }
	// A plain look at a plan file shows its plan, whatever limit that was made for.
	if len(job.Plans) > 0 && !insist && limit == auto.DefaultMaxError && !slices.ContainsFunc(job.Plans, saved) {
		limit = job.Plans[len(job.Plans)-1].MaxError
	}
	if f.replan || f.link != "" {
		job.Plans = nil
	}
	view := topologyView{Job: job, saved: slices.ContainsFunc(job.Plans, saved)}
	switch view.plan, view.noPlan = job.Plan(limit); {
	case view.noPlan != nil && insist:
		return fmt.Errorf("no plan: %w", view.noPlan)
	case view.noPlan != nil && (f.json || f.dot):
		cmd.PrintErrln("mxcomm: no plan:", view.noPlan)
	case view.noPlan == nil && len(job.Links) > 0:
		job.Plans = append(slices.DeleteFunc(job.Plans, saved), view.plan) // readers take the last
	}
	switch {
	case f.json:
		return printJSON(out, job)
	case f.dot:
		return view.printGraph(out)
	}
	return view.printTables(out)
}

// find returns the job to show, or nil on a rank that does not print.
func (f *topologyFlags) find(cmd *cobra.Command, files []string) (job *topology.Job, err error) {
	var network bitrate.Rate
	if cmd.Flags().Changed("link") {
		if network, err = bitrate.Parse(f.link); err != nil {
			return nil, fmt.Errorf("--link: %w", err)
		}
	}
	if err := f.check(cmd); err != nil {
		return nil, err
	}
	switch running := f.job || f.local > 0; {
	case running && len(files) > 0:
		return nil, errors.New("--job and --local show a running job, and take no file")
	case running:
		job, err = f.surveyJob(cmd)
	case slices.ContainsFunc([]string{"device", "transport", "route", "timeout", "insecure"}, cmd.Flags().Changed):
		return nil, errors.New("--device, --transport, --route, --timeout and --insecure are for a running job: add --job or --local")
	case len(files) > 0:
		job, err = readTopologies(cmd.InOrStdin(), files)
	default:
		job, err = surveyHost(cmd.Context())
	}
	if job == nil || err != nil || network == 0 {
		return job, err
	}
	return job, assumeNetwork(job, network)
}

// surveyHost puts a rank on each visible GPU, or else one in host memory.
func surveyHost(ctx context.Context) (*topology.Job, error) {
	job, err := discover.Host()
	if err != nil {
		return nil, err
	}
	if job.Codecs, err = survey.Codecs(); err != nil {
		return nil, err
	}
	var ranks []topology.Rank
	for i, d := range job.Devices {
		if d.Index >= 0 {
			ranks = append(ranks, topology.Rank{Device: &i})
		}
	}
	if len(ranks) == 0 {
		return job, errors.Join(survey.TimeCPU(ctx, job.Codecs), job.Connect())
	}
	slices.SortStableFunc(ranks, func(a, b topology.Rank) int { return job.Devices[*a.Device].Index - job.Devices[*b.Device].Index })
	job.Ranks = ranks
	job.Hosts[0].Probes = append(job.Hosts[0].Probes, discover.TryGPU(ctx, job.Devices[*ranks[0].Device], job.Codecs))
	return job, errors.Join(ctx.Err(), job.Connect())
}

func printPart(out io.Writer, device string) error {
	part, err := discover.Host()
	if err != nil {
		return err
	}
	if device != "cpu" {
		platform, number, _ := strings.Cut(device, ":")
		index, err := strconv.Atoi(number)
		if err != nil || index < 0 {
			return fmt.Errorf("--part %q is not cpu, cuda:N or hip:N", device)
		}
		if err := discover.UseDevice(part, platform, index); err != nil {
			return err
		}
	}
	if part.Codecs, err = survey.Codecs(); err != nil {
		return err
	}
	return printJSON(out, part)
}

func readTopologies(stdin io.Reader, paths []string) (*topology.Job, error) {
	parts := make([]*topology.Job, len(paths))
	for i, path := range paths {
		var err error
		if path == "-" {
			parts[i], err = topology.Read(stdin)
		} else {
			parts[i], err = topology.Load(path)
		}
		if err != nil {
			return nil, err
		}
	}
	if len(parts) == 1 {
		return parts[0], nil
	}
	return topology.Merge(parts...)
}

func assumeNetwork(job *topology.Job, rate bitrate.Rate) error {
	found := false
	for i := range job.Links {
		if l := &job.Links[i]; l.Class == topology.OverNetwork {
			l.Bandwidth, l.PerPair, l.Measured, found = float64(rate)/8, false, false, true
		}
	}
	if !found {
		return errors.New("--link sets the network's bandwidth, but no two ranks here talk over a network: give a file for each host")
	}
	return job.Connect()
}
