package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/discover"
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
		measured, err := auto.Survey(ctx, discover.Ranks((*exchange.Group)(g), site.Engine()))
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
