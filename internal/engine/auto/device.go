package auto

import (
	"context"

	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
	"github.com/mxcomm/mxcomm/topology"
)

// A deviceEngine works on GPU buffers.
type deviceEngine interface{ Device() *gpu.Device }

func timeCodecs(ctx context.Context, e exchange.Engine, codecs []topology.Codec) error {
	if d, ok := e.(deviceEngine); ok {
		return survey.TimeGPU(ctx, d.Device(), codecs)
	}
	return survey.TimeCPU(ctx, codecs)
}

// place puts the rank on its GPU if its bytes leave from there. Without a route
// of its own, an engine sends them from host memory, over the group's sockets.
func place(part *topology.Job, e exchange.Engine) error {
	if d, ok := e.(deviceEngine); ok && e.Route() != "" {
		return survey.UseDevice(part, d.Device().Platform(), d.Device().Index())
	}
	return nil
}
