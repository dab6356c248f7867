package auto

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/topology"
)

// A policy looks pieces up in a plan.
type policy struct {
	job     *topology.Job
	plan    topology.Plan
	names   []string // most precise first
	codecs  []format.Spec
	slowest int // the link whose choice serves a piece that every rank gets
	text    string
}

func newPolicy(job *topology.Job, plan topology.Plan) (*policy, error) {
	p := &policy{job: job, plan: plan, slowest: -1}
	byError := slices.SortedStableFunc(slices.Values(job.Codecs), func(a, b topology.Codec) int { return cmp.Compare(a.Error, b.Error) })
	for _, c := range byError {
		codec, err := format.Parse(c.Name)
		if err != nil {
			return nil, fmt.Errorf("the plan: %w", err)
		}
		p.names, p.codecs = append(p.names, c.Name), append(p.codecs, codec)
	}
	// Ranks compare this text on each call, so two plans can never meet.
	digest := fnv.New32a()
	for i, l := range job.Links {
		if i == 0 || l.RankBandwidth() < job.Links[p.slowest].RankBandwidth() {
			p.slowest = i
		}
		_, _ = fmt.Fprintln(digest, l.Pairs)
	}
	_, _ = fmt.Fprintln(digest, plan, p.names, p.slowest)
	p.text = fmt.Sprintf("auto:%g@%06x", plan.MaxError, digest.Sum32()>>8)
	return p, nil
}

func (p *policy) String() string { return p.text }

func (p *policy) Codec(from, to, values, cols int) format.Spec {
	link := p.slowest
	if to >= 0 {
		link = p.job.Between(from, to)
	}
	if link < 0 {
		return format.Spec{} // none
	}
	// A plan knows nothing of widths. Where filling narrow rows to whole groups
	// takes back what its codec saves, a more precise one is smaller or equal.
	planned := slices.Index(p.names, p.plan.Codec(link, values))
	const wide = 4096
	best := p.codecs[planned]
	for _, c := range slices.Backward(p.codecs[:planned]) {
		// One that is smaller on wide rows too was passed over for its speed.
		if c.Size(1, cols) <= best.Size(1, cols) && c.Size(1, wide) >= p.codecs[planned].Size(1, wide) {
			best = c
		}
	}
	return best
}
