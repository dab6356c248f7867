package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/tool/launch"
	"github.com/mxcomm/mxcomm/internal/tool/trial"
	"github.com/mxcomm/mxcomm/topology"
)

// surveyJob measures a running job. Only the process that prints gets the result.
func (f *topologyFlags) surveyJob(cmd *cobra.Command) (job *topology.Job, err error) {
	if f.launches() {
		var data []byte
		err := f.launch(cmd, func(rank int, results io.Reader) (err error) {
			if rank == 0 {
				data, err = io.ReadAll(results)
			}
			return err
		})
		if err != nil {
			return nil, err
		}
		return topology.Read(bytes.NewReader(data))
	}
	err = f.asRank(cmd.Context(), func(ctx context.Context, g *all2all.Group, site trial.Site) error {
		measured, err := surveySite(ctx, g, site)
		switch {
		case err != nil || g.Rank() != 0:
			return err
		case f.local > 0:
			return json.NewEncoder(launch.Results()).Encode(measured)
		}
		job = measured
		return nil
	})
	return job, err
}

// surveySite measures what auto would. A site shows its engine only to the
// group's resolver, so the survey takes that place for one tiny step.
func surveySite(ctx context.Context, g *all2all.Group, site trial.Site) (job *topology.Job, err error) {
	core := (*exchange.Group)(g)
	core.SetResolver(func(ctx context.Context, e exchange.Engine, _ string) (_ exchange.Policy, err error) {
		job, err = auto.Survey(ctx, core, e)
		return exchange.Fixed{}, err
	})
	ones := slices.Repeat([]int{1}, g.Size())
	spec := trial.Spec{Layout: all2all.Layout{Batch: ones, Dims: ones}, Steps: 1, Forward: "auto", Backward: "auto"}
	tensors, err := trial.Load(trial.Gaussian{}, spec.Layout, g.Rank())
	if err == nil {
		_, err = trial.Run(ctx, g, site, spec, tensors)
	}
	return job, err
}
