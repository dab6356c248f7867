package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
)

// onHosts describes a bfloat16 job on hosts of 8, with the rounds that PyTorch takes on NCCL.
func onHosts(hosts int) plan.Params { return onHostsOf(hosts, 8) }

// onHostsOf is onHosts with so many ranks on each. They are numbered host by host.
func onHostsOf(hosts, ranksOfEach int) plan.Params {
	labels := make([]int, hosts*ranksOfEach)
	for rank := range labels {
		labels[rank] = rank / ranksOfEach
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

func TestAnAllReduceSendsItsFirstRoundFromTheSource(t *testing.T) {
	for _, values := range []int{256 << 20, 25<<19 + 3, 1000} {
		c := onHosts(16)
		for _, c.Rank = range []int{0, 77, 127} {
			for _, step := range plan.AllReduce(c, values).Steps {
				first := step.Await == nil
				if first && (!step.Start.FromSource || len(step.Ops) > 0) {
					t.Fatalf("%d values: the first round follows %d ops", values, len(step.Ops))
				}
				if len(step.Ops) > 1 || len(step.Ops) == 1 && len(step.Ops[0].Pieces) > 2 {
					t.Fatalf("%d values: a step has %d ops, the first of %d pieces", values, len(step.Ops), len(step.Ops[0].Pieces))
				}
			}
		}
	}
}

// Inner communicators change which rank owns a value, but only where that changes no result.
func TestInnerCommunicatorsChangeNoResult(t *testing.T) {
	for seed := range uint64(60) {
		rng := rand.New(rand.NewPCG(seed, 1))
		c := typed(rng, plan.Params{Link: plan.Link{MinChunk: pick(rng, 100, 3000, 1<<20), Lag: 1 + rng.IntN(2), Ahead: rng.IntN(2), Collectives: true}})
		c = inDomains(rng, c, equalDomains(rng, 0))
		segments := draw(rng, 1+rng.IntN(4), 1, 7, 64, 1000, 9000)
		all := everyones(c.Ranks, total(segments))
		bucket := func(c plan.Params) (*plan.Plan, []float32) { return plan.Bucket(c, segments, segments), all[c.Rank] }
		c.Link.Inner = false
		want := simulate(t, c, bucket)
		c.Link.Inner = true
		grouptest.Equal(t, fmt.Sprintf("seed %d, %v", seed, c.Policy), slices.Concat(simulate(t, c, bucket)...), slices.Concat(want...))
	}
}

// layer lists the lengths of 36 parameters, and the ranges of every third, which is a norm.
// The ranges repeat for so many shards.
func layer(matrix, norm, shards int) (lengths []int, norms []plan.Range) {
	lengths = slices.Repeat([]int{matrix, matrix, norm}, 12)
	for i := range 12 * shards {
		end := (i + 1) * (2*matrix + norm)
		norms = append(norms, plan.Range{Start: end - norm, End: end})
	}
	return lengths, norms
}

// largeCalls plans each collective for a layer of 400 million values.
var largeCalls = map[string]func(c plan.Params) *plan.Plan{
	"all-reduce": func(c plan.Params) *plan.Plan { return plan.AllReduce(c, 24<<24) },
	"bucket": func(c plan.Params) *plan.Plan {
		lengths, norms := layer(1<<24, 4096, 1)
		c.Unrounded = norms
		return plan.Bucket(c, lengths, lengths)
	},
	"reduce-scatter": func(c plan.Params) *plan.Plan { return plan.ReduceScatter(shardedLayer(c)) },
	"all-gather":     func(c plan.Params) *plan.Plan { return plan.AllGather(shardedLayer(c)) },
}

func shardedLayer(c plan.Params) (_ plan.Params, _ plan.Layout, widths []int) {
	widths, c.Unrounded = layer(1<<24/c.Ranks, 4096/c.Ranks, c.Ranks)
	return c, plan.Rows(slices.Repeat([]int{1}, c.Ranks), 1, total(widths)), widths
}

func TestAt4096RanksOnlyTheDomainAndTheRailTakePart(t *testing.T) {
	c := onHosts(512)
	for name, call := range largeCalls {
		// Only a bucket's shards are unequal, so that it takes a whole host to count its bytes.
		sample := []int{2405}
		if name == "bucket" {
			sample = []int{2400, 2401, 2402, 2403, 2404, 2405, 2406, 2407}
		}
		for _, c.Link.Collectives = range []bool{true, false} {
			var between, betweenOnWhole int
			for _, c.Rank = range sample {
				c.Link.Inner = true
				p := call(c)
				checkRounds(t, c, p)
				if slices.ContainsFunc(routesOf(p), func(r route) bool { return r.Level == plan.Whole }) {
					t.Fatalf("%s has the rounds %v", name, routesOf(p))
				}
				c.Link.Inner = false
				between, betweenOnWhole = between+p.Between, betweenOnWhole+call(c).Between
			}
			if between == 0 || between > betweenOnWhole {
				t.Errorf("%s sends %d bytes out of a host, over %d", name, between, betweenOnWhole)
			}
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
