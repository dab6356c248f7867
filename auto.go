package mxcomm

import (
	"log/slog"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/auto"
	"github.com/mxcomm/mxcomm/internal/engine/discover"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
)

// AutoConfig holds the settings of the codec "auto", which picks a codec for
// each pair of ranks and each size. It measures the links when first used.
type AutoConfig struct {
	// MaxError is the largest relative error, on Gaussian values, that a codec
	// may have. The default is $MXCOMM_AUTO_MAX_ERROR, or else 0.12, which admits
	// MX4. A codec name such as "auto:0.03" or "auto:0" overrides it.
	MaxError float64
	// PlanFile makes runs repeatable. If rank 0 finds the file, all ranks follow
	// it and measure nothing; if not, rank 0 saves the plan there. The default
	// is $MXCOMM_AUTO_PLAN, or else no file.
	PlanFile string
}

// attachAuto teaches a group the names auto and fp8. log, which may be nil,
// gets the reason for each choice.
func attachAuto(group *all2all.Group, cfg AutoConfig, log *slog.Logger) {
	discover.Attach((*exchange.Group)(group), &auto.Resolver{MaxError: cfg.MaxError, PlanFile: cfg.PlanFile, Logger: log})
}
