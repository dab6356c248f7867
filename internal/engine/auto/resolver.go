package auto

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"strings"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/atomicfile"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/topology"
)

// A Resolver answers one group's questions about codec names. Its zero fields
// come from the environment.
type Resolver struct {
	Group    *exchange.Group
	MaxError float64
	PlanFile string
	Logger   *slog.Logger

	jobs   map[[2]string]*topology.Job // by the engine's kernel and route
	pinned *topology.Job
	owner  *topology.Job // the job that PlanFile was written from
}

// Resolve is an [exchange.Resolver].
func (r *Resolver) Resolve(ctx context.Context, e exchange.Engine, name string) (exchange.Policy, error) {
	if rest, ok := strings.CutPrefix(name, "fp8"); ok {
		if _, err := compress.Parse(name); err != nil {
			return nil, err
		}
		job, err := describe(ctx, r.Group, e, nil)
		if err != nil {
			return nil, err
		}
		codec, err := compress.Parse(job.FP8() + rest)
		return exchange.Fixed(codec), err
	}
	limit, err := r.limit(name)
	if err != nil {
		return nil, err
	}
	job, err := r.job(ctx, e)
	if err != nil {
		return nil, err
	}
	plan, err := job.Plan(limit)
	if err != nil && job == r.pinned {
		return nil, fmt.Errorf("the plan file has no plan for an error limit of %g, and %w", limit, err)
	} else if err != nil {
		return nil, err
	}
	if err := r.keep(job, plan); err != nil {
		return nil, err
	}
	if r.Logger != nil && r.Group.Link().Rank() == 0 {
		for _, c := range plan.Choices {
			l := job.Links[c.Link]
			r.Logger.InfoContext(ctx, "auto chose a codec", "max_error", limit, "link", l.Class, "bandwidth", l.Bandwidth,
				"min_values", c.MinValues, "codec", c.Codec, "reason", c.Reason, "pinned", job == r.pinned)
		}
	}
	return newPolicy(job, plan)
}

func (r *Resolver) limit(name string) (float64, error) {
	if text, ok := strings.CutPrefix(name, "auto:"); ok {
		return ParseMaxError(text)
	}
	switch {
	case name != "auto":
		return 0, fmt.Errorf("unknown codec %q: write auto, or auto:0.03 for an error limit", name)
	case r.MaxError != 0:
		return r.MaxError, nil
	}
	return MaxErrorFromEnv()
}

// job returns the pinned job if rank 0 has a plan file, and else the measured one.
func (r *Resolver) job(ctx context.Context, e exchange.Engine) (*topology.Job, error) {
	var err error
	if r.jobs == nil {
		r.jobs = map[[2]string]*topology.Job{}
		r.PlanFile = cmp.Or(r.PlanFile, os.Getenv("MXCOMM_AUTO_PLAN"))
		if r.pinned, err = r.sharePlanFile(ctx); err != nil {
			return nil, err
		}
	}
	if r.pinned != nil {
		return r.pinned, nil
	}
	key := [2]string{e.Kernel(), e.Route()}
	if r.jobs[key] == nil {
		r.jobs[key], err = Survey(ctx, r.Group, e)
	}
	return r.jobs[key], err
}

// sharePlanFile gives every rank the job in rank 0's file, or nil if it has none.
func (r *Resolver) sharePlanFile(ctx context.Context) (*topology.Job, error) {
	var data []byte
	if r.Group.Link().Rank() == 0 && r.PlanFile != "" {
		job, err := topology.Load(r.PlanFile)
		switch size := r.Group.Link().Size(); {
		case errors.Is(err, fs.ErrNotExist):
			err = nil
		case err != nil:
		case len(job.Ranks) != size:
			err = fmt.Errorf("%s is a plan for %d ranks, and the job has %d: delete it to plan anew", r.PlanFile, len(job.Ranks), size)
		default:
			data, err = json.Marshal(job)
		}
		if err != nil {
			return nil, err
		}
	}
	var received []byte
	for {
		const piece = 1 << 20 // the most that Share takes
		all, err := r.Group.Share(ctx, data[:min(piece, len(data))])
		if err != nil {
			return nil, err
		}
		data, received = data[min(piece, len(data)):], append(received, all[0]...)
		if len(all[0]) < piece {
			break
		}
	}
	if len(received) == 0 {
		return nil, nil
	}
	return topology.Read(bytes.NewReader(received))
}

// keep adds a new plan to a measured job, and saves the first such job.
func (r *Resolver) keep(job *topology.Job, plan topology.Plan) error {
	if job == r.pinned || slices.ContainsFunc(job.Plans, func(p topology.Plan) bool { return p.MaxError == plan.MaxError }) {
		return nil
	}
	job.Plans = append(job.Plans, plan)
	if r.owner = cmp.Or(r.owner, job); job != r.owner || r.PlanFile == "" || r.Group.Link().Rank() != 0 {
		return nil
	}
	data, err := json.MarshalIndent(job, "", "  ")
	if err != nil {
		return err
	}
	file, err := atomicfile.Replace(r.PlanFile)
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := file.Write(append(data, '\n')); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}
