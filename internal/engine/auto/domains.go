package auto

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/engine/survey"
)

// Place is what a rank knows of its domain without probing its hardware.
type Place struct {
	// Stated is the user's label for the domain, if any.
	Stated string
	// OnGPU is set if the rank's bytes leave from a GPU. HostLabel is then its NCCL_HOSTID.
	OnGPU     bool
	HostLabel string
}

const stated = "stated "

// Label is equal among the ranks of one domain. NVLink may join several hosts,
// which only a probe of the GPU shows.
func (p Place) Label(ctx context.Context, r Ranks, probe bool, log *slog.Logger) string {
	if label := strings.TrimSpace(p.Stated); label != "" {
		return stated + label
	}
	if probe && p.OnGPU {
		part, err := r.Describe()
		if err == nil {
			return part.Domain(0)
		}
		log.WarnContext(ctx, "the GPU could not be probed, so its host counts as its domain; MXCOMM_DOMAIN states another", "error", err)
	}
	return "host " + survey.HostID(p.HostLabel)
}

// Domains finds which ranks a fast link joins. All ranks call it together.
func Domains(ctx context.Context, r Ranks, p Place, log *slog.Logger) (*plan.Domains, error) {
	labels, err := shareText(ctx, r, p.Label(ctx, r, false, log))
	if err != nil {
		return nil, err
	}
	with := slices.IndexFunc(labels, func(l string) bool { return strings.HasPrefix(l, stated) })
	without := slices.IndexFunc(labels, func(l string) bool { return !strings.HasPrefix(l, stated) })
	if with >= 0 && without >= 0 {
		return nil, fmt.Errorf("rank %d states its domain and rank %d does not: set MXCOMM_DOMAIN on all ranks or on none", with, without)
	}
	if domains := plan.NewDomains(labels); domains == nil || with >= 0 || !p.OnGPU {
		return domains, nil
	}
	labels, err = shareText(ctx, r, p.Label(ctx, r, true, log))
	return plan.NewDomains(labels), err
}

func shareText(ctx context.Context, r Ranks, text string) (texts []string, err error) {
	all, err := r.Share(ctx, []byte(text), nil)
	for _, data := range all {
		texts = append(texts, string(data))
	}
	return texts, err
}
