package topology_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mxcomm/mxcomm/topology"
)

func pair(t rapid.TB, link topology.Link, codecs []topology.Codec) *topology.Job {
	link.Class, link.Pairs = topology.OverNetwork, [][2]string{{"0", "1"}}
	return merge(t, &topology.Job{Hosts: make([]topology.Host, 2), Ranks: []topology.Rank{{}, {Host: 1}}, Links: []topology.Link{link}, Codecs: codecs})
}

func TestPlanFollowsLinkSizeAndLimit(t *testing.T) {
	slowCodecs := slices.Clone(gpuCodecs)
	for i := range slowCodecs[1:] {
		slowCodecs[1+i].Encode = 1e9
	}
	for _, c := range []struct {
		bandwidth, limit float64
		codecs           []topology.Codec
		values           int
		want             string
	}{
		{1e9, 0.12, gpuCodecs, 1 << 20, "mx4:16"},
		{1e9, 0.11, gpuCodecs, math.MaxInt, "mx4:16"},
		{1e9, 0.1, gpuCodecs, 1 << 20, "int8:32"},
		{1e9, 0.002, gpuCodecs, 1 << 20, "bf16"},
		{1e9, 0, gpuCodecs, 1 << 20, "none"},
		{1e9, 0.12, gpuCodecs, 64, "none"},
		{1e9, 0.12, gpuCodecs, 0, "none"},
		{100e9, 0.12, slowCodecs, 1 << 20, "none"},
		{1e8, 0.12, slowCodecs, 1 << 20, "mx4:16"},
	} {
		plan, err := pair(t, topology.Link{Bandwidth: c.bandwidth}, c.codecs).Plan(c.limit)
		if got := plan.Codec(0, c.values); err != nil || got != c.want || plan.Codec(-1, c.values) != "none" {
			t.Errorf("%+v: got %s, %v", c, got, err)
		}
	}
}

func TestChoicesAreFastPreciseAndExplained(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		power := func(name string, low, high float64) float64 {
			return math.Pow(10, rapid.Float64Range(low, high).Draw(t, name))
		}
		codecs := slices.Clone(gpuCodecs)
		for i := range codecs {
			codecs[i].Encode, codecs[i].Decode = power("encode", 8, 12), power("decode", 8, 12)
		}
		link, limit := topology.Link{Bandwidth: power("bandwidth", 6, 12), Latency: power("latency", -6, -2)}, power("limit", -4, 0)
		plan, err := pair(t, link, codecs).Plan(limit)
		if err != nil || slices.ContainsFunc(plan.Choices, func(c topology.Choice) bool { return !strings.Contains(c.Reason, "fastest") }) {
			t.Fatal(plan, err)
		}
		seconds := func(c topology.Codec, values int) float64 {
			return link.Latency + float64(values)*(4/c.Encode+4/c.Decode+c.BytesPerValue/link.Bandwidth)
		}
		allowed := slices.DeleteFunc(slices.Clone(codecs), func(c topology.Codec) bool { return c.Error > limit })
		fastest := func(values int) float64 {
			best := math.Inf(1)
			for _, c := range allowed {
				best = min(best, seconds(c, values))
			}
			return best
		}
		values := int(power("values", 0.5, 8.5))
		at := slices.IndexFunc(allowed, func(c topology.Codec) bool { return c.Name == plan.Codec(0, values) })
		if at < 0 || seconds(allowed[at], values) > 1.0301*fastest(values) {
			t.Fatalf("%s is too coarse or too slow for %d values", plan.Codec(0, values), values)
		}
		for _, c := range allowed {
			if c.Error < allowed[at].Error && seconds(c, 2*values) < 1.0299*fastest(2*values) {
				t.Fatalf("%s would do for %d values, and is more precise than %s", c.Name, values, allowed[at].Name)
			}
		}
	})
}

func TestNoPlanOnAGuess(t *testing.T) {
	for want, job := range map[string]*topology.Job{
		"bandwidth of the network link is unknown": pair(t, topology.Link{}, gpuCodecs),
		"speed of the codecs is unknown":           pair(t, topology.Link{Bandwidth: 1e9}, []topology.Codec{{Name: "none", BytesPerValue: 4}}),
		"no codec keeps":                           pair(t, topology.Link{Bandwidth: 1e9}, gpuCodecs[1:2]),
	} {
		if _, err := job.Plan(0.01); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for _, limit := range []float64{-1, 2, math.NaN()} {
		if _, err := pair(t, topology.Link{Bandwidth: 1e9}, gpuCodecs).Plan(limit); err == nil {
			t.Errorf("a limit of %g was accepted", limit)
		}
	}
}
