package peer

import (
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// The planner's tests run every collective as a script. These count what it copies.
func TestOnlyGathersAreCopied(t *testing.T) {
	const ranks, values = 4, 1 << 16
	codec, _ := format.Parse("mx4:16")
	g := Geometry{Members: ranks, Cell: 4096, Lag: 1}
	link := NewLink(1, []int{0, 1, 2, 3}, []uintptr{1 << 30, 2 << 30, 3 << 30, 4 << 30}, g)
	c := plan.Params{Rank: 1, Ranks: ranks, Link: g.Link(), Policy: plan.Fixed(codec), Factor: 1}
	each := func(n int) []int { return slices.Repeat([]int{n}, ranks) }
	gathered := (ranks - 1) * codec.Size(1, values/ranks)
	mixed := c
	mixed.Unrounded = []plan.Range{{Start: values + 1024, End: values + 2048}}
	for name, test := range map[string]struct {
		plan   *plan.Plan
		copied int
	}{
		"all-to-all":        {plan.Exchange(c, plan.Runs(each(values)), plan.Runs(each(values))), 0},
		"pooled":            {plan.Pooled(c, plan.Rows(each(512), 1, 64), plan.Columns(each(64), 512), each(512), each(64)), 0},
		"reduce-scatter":    {plan.ReduceScatter(c, plan.Runs(each(values)), nil), 0},
		"with exact pieces": {plan.ReduceScatter(mixed, plan.Runs(each(values)), nil), 0},
		"all-reduce":        {plan.AllReduce(c, values), gathered},
	} {
		script, copied := link.Bind(test.plan, Workspace{InPlace: true}), 0
		for _, step := range script.Steps {
			for _, a := range slices.Concat(step.arrive, step.compute, step.depart) {
				for _, c := range a.copies {
					copied += c.Bytes
				}
			}
		}
		if copied != test.copied || script.Bytes != test.plan.Bytes {
			t.Errorf("%s copies %d bytes and writes %d to peers, not %d and %d", name, copied, script.Bytes, test.copied, test.plan.Bytes)
		}
	}
}
