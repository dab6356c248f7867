package main

import (
	"context"
	"errors"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/internal/auto"
	"github.com/mxcomm/mxcomm/internal/exchange"
	"github.com/mxcomm/mxcomm/topology"
)

// surveyJob joins the job and measures it. Only rank 0 gets the result.
func (f *topologyFlags) surveyJob(ctx context.Context) (job *topology.Job, err error) {
	group, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, group.Close()) }()
	core := (*exchange.Group)(group)
	if job, err = auto.Survey(ctx, core, exchange.Host{}); err != nil {
		return nil, core.Abort("surveying the job", err)
	}
	if group.Rank() != 0 {
		return nil, nil
	}
	return job, nil
}
