package plan_test

import (
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// onHosts describes a bfloat16 job on hosts of 8, with the rounds that PyTorch takes on NCCL.
func onHosts(hosts int) plan.Params {
	labels := make([]int, 8*hosts)
	for rank := range labels {
		labels[rank] = rank / 8
	}
	return plan.Params{
		Ranks: len(labels), Domains: plan.NewDomains(labels), Policy: plan.Fixed(compress.MustParse("mx4:16")), Factor: 1,
		Source: format.BFloat16, Target: format.BFloat16, Exact: format.Exact(format.BFloat16),
		Link: plan.Link{RoundBytes: 48 << 20, MinChunk: 512 << 10, MaxChunk: 32 << 20, Lag: 1, Collectives: true, Inner: true},
	}
}

func equalShards(c plan.Params, values int) plan.Layout {
	return plan.Runs(slices.Repeat([]int{values}, c.Ranks))
}

// route is the shape and the level of a round.
type route struct {
	plan.Shape
	plan.Level
}

func routesOf(p *plan.Plan) (routes []route) {
	for _, round := range roundsOf(p) {
		routes = append(routes, route{round.Shape, round.Level})
	}
	return routes
}

func TestInnerCommunicatorsTakeTheirOwnCollectives(t *testing.T) {
	c := onHosts(4)
	scatter := []route{{plan.AllToAll, plan.Domain}, {plan.AllToAll, plan.Rail}}
	gather := []route{{plan.Gather, plan.Rail}, {plan.Gather, plan.Domain}}
	// Rank 9 alone has a longer shard, on rail 1, and rail 2 has no values.
	uneven := slices.Repeat([]int{4096, 4096, 0, 4096, 4096, 4096, 4096, 4096}, 4)
	uneven[9] += 256
	for _, test := range []struct {
		name string
		rank int
		plan func(plan.Params) *plan.Plan
		want []route
	}{
		{"reduce-scatter", 5, func(c plan.Params) *plan.Plan { return plan.ReduceScatter(c, equalShards(c, 4096), nil) }, scatter},
		{"all-reduce", 5, func(c plan.Params) *plan.Plan { return plan.AllReduce(c, 1<<18) }, slices.Concat(scatter, gather)},
		// Each shard encodes to 1.1 MiB of the link's 1.5, and would be 4 MiB unrounded.
		{"all-gather", 5, func(c plan.Params) *plan.Plan { return plan.AllGather(c, equalShards(c, 2<<20), nil) }, gather},
		{"all-gather of scalars", 5, func(c plan.Params) *plan.Plan { return plan.AllGather(c, equalShards(c, 1), nil) }, gather},
		{"even rail", 0, func(c plan.Params) *plan.Plan { return plan.AllGather(c, plan.Runs(uneven), nil) }, gather},
		{"uneven rail", 1, func(c plan.Params) *plan.Plan { return plan.AllGather(c, plan.Runs(uneven), nil) }, []route{{plan.Spread, plan.Rail}, gather[1]}},
		{"empty rail's gather", 2, func(c plan.Params) *plan.Plan { return plan.AllGather(c, plan.Runs(uneven), nil) }, []route{{plan.Pairs, plan.Rail}, gather[1]}},
		{"empty rail's scatter", 2, func(c plan.Params) *plan.Plan { return plan.ReduceScatter(c, plan.Runs(uneven), nil) }, []route{scatter[0], {plan.Pairs, plan.Rail}}},
	} {
		c.Rank = test.rank
		if got := routesOf(test.plan(c)); !slices.Equal(got, test.want) {
			t.Errorf("%s: rounds %v, want %v", test.name, got, test.want)
		}
	}
}

func TestOtherDomainsUpsetTheBalance(t *testing.T) {
	var total uint64
	for rank, labels := range [][]int{{0, 0, 1, 1}, {0, 0, 1, 1}, {0, 0, 1, 1}, {0, 1, 1, 1}} {
		c := plan.Params{Rank: rank, Ranks: 4, Domains: plan.NewDomains(labels), Link: plan.Link{MinChunk: 1000, Lag: 1}, Policy: plan.Fixed{}}
		total += plan.AllReduce(c, 100).Balance
	}
	if total == 0 {
		t.Error("rank 3 has other domains, unnoticed")
	}
}
