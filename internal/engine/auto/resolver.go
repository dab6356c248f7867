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

	"github.com/mxcomm/mxcomm/internal/atomicfile"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/topology"
)

// A Resolver answers one group's questions about codec names. Its zero fields
// come from the environment.
type Resolver struct {
	MaxError float64
	PlanFile string
	Logger   *slog.Logger
	// Getenv stands in for os.Getenv, which in a shared library misses the changes of its host.
	Getenv func(string) string

	opened bool
	pinned *topology.Job
	jobs   map[string]*topology.Job // by the kind of buffers
	owner  *topology.Job            // the job that PlanFile was written from
}

// Resolve turns a name that starts with auto or fp8 into a policy. All ranks call it together.
func (r *Resolver) Resolve(ctx context.Context, ranks Ranks, name string) (plan.Policy, error) {
	if err := plan.CheckName(name); err != nil {
		return nil, err
	}
	if rest, ok := strings.CutPrefix(plan.Normalize(name), "fp8"); ok {
		job, err := describe(ctx, ranks, nil)
		if err != nil {
			return nil, err
		}
		codec, err := format.Parse(job.FP8() + rest)
		return plan.Fixed(codec), err
	}
	limit, err := r.limit(name)
	if _, err := ranks.Share(ctx, nil, err); err != nil {
		return nil, err
	}
	job, err := r.job(ctx, ranks)
	if err != nil {
		return nil, err
	}
	choices, err := job.Plan(limit)
	if err != nil && job == r.pinned {
		err = fmt.Errorf("the plan file has no plan for an error limit of %g, and %w", limit, err)
	}
	if err == nil && ranks.Rank() == 0 {
		r.explain(ctx, job, choices)
		err = r.keep(job, choices)
	}
	if _, err := ranks.Share(ctx, nil, err); err != nil {
		return nil, err
	}
	return newPolicy(job, choices)
}

func (r *Resolver) explain(ctx context.Context, job *topology.Job, p topology.Plan) {
	if r.Logger == nil {
		return
	}
	for _, c := range p.Choices {
		l := job.Links[c.Link]
		r.Logger.InfoContext(ctx, "auto chose a codec", "max_error", p.MaxError, "link", l.Class, "bandwidth", l.Bandwidth,
			"min_values", c.MinValues, "codec", c.Codec, "reason", c.Reason, "pinned", job == r.pinned)
	}
}

func (r *Resolver) getenv(name string) string {
	if r.Getenv != nil {
		return r.Getenv(name)
	}
	return os.Getenv(name)
}

func (r *Resolver) limit(name string) (float64, error) {
	if _, text, ok := strings.Cut(name, ":"); ok {
		return plan.ParseMaxError(text)
	}
	if r.MaxError != 0 {
		return r.MaxError, nil
	}
	return maxErrorFrom(r.getenv)
}

// job returns the pinned job if rank 0 has a plan file, and else the measured one.
func (r *Resolver) job(ctx context.Context, ranks Ranks) (_ *topology.Job, err error) {
	if !r.opened {
		r.PlanFile = cmp.Or(r.PlanFile, r.getenv("MXCOMM_AUTO_PLAN"))
		if r.pinned, err = r.sharePlanFile(ctx, ranks); err != nil {
			return nil, err
		}
		r.opened, r.jobs = true, map[string]*topology.Job{}
	}
	if r.pinned != nil {
		return r.pinned, nil
	}
	if r.jobs[ranks.Kind()] == nil {
		r.jobs[ranks.Kind()], err = Survey(ctx, ranks)
	}
	return r.jobs[ranks.Kind()], err
}

// sharePlanFile gives every rank the job in rank 0's file, or nil if it has none.
func (r *Resolver) sharePlanFile(ctx context.Context, ranks Ranks) (*topology.Job, error) {
	var data []byte
	var err error
	if ranks.Rank() == 0 && r.PlanFile != "" {
		data, err = readPlanFile(r.PlanFile, ranks.Size())
	}
	all, err := ranks.Share(ctx, data, err)
	if err != nil || len(all[0]) == 0 {
		return nil, err
	}
	return topology.Read(bytes.NewReader(all[0]))
}

func readPlanFile(path string, ranks int) ([]byte, error) {
	job, err := topology.Load(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case len(job.Ranks) != ranks:
		return nil, fmt.Errorf("%s is a plan for %d ranks, and the group has %d: delete it to plan anew", path, len(job.Ranks), ranks)
	}
	return json.Marshal(job)
}

// keep saves the first measured job, with each plan that is made for it.
func (r *Resolver) keep(job *topology.Job, p topology.Plan) error {
	if r.owner = cmp.Or(r.owner, job); job == r.pinned || job != r.owner || r.PlanFile == "" {
		return nil
	}
	job.Plans = append(slices.DeleteFunc(job.Plans, func(old topology.Plan) bool { return old.MaxError == p.MaxError }), p)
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
