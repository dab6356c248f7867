package all2all_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

// inDomains runs f on a rank for each letter of hosts, which is its domain.
func inDomains(t *testing.T, hosts string, f func(g *all2all.Group) error) {
	t.Helper()
	cfg := all2all.Config{Domain: func(rank int) string { return hosts[rank:][:1] }}
	if err := errors.Join(grouptest.Run(transport.InProcess(len(hosts)), cfg, f)...); err != nil {
		t.Fatal(err)
	}
}

func TestAllReduceInTwoLevels(t *testing.T) {
	for _, hosts := range []string{"aaabcc", "abcaca", "abababab"} {
		for _, n := range []int{0, 1, 7, 100, 600_011} {
			all := inputs(len(hosts), n)
			exact := grouptest.Sum("none", all)
			inDomains(t, hosts, func(g *all2all.Group) error {
				domains := g.Domains()
				want := grouptest.RoundTrip("mx4:16", grouptest.SumInLevels("mx4:16", all, func(rank int) int { return domains[rank] }))
				if compress.MustParse("mx4:16").Size(1, n) >= 4*n {
					want = exact
				}
				got := slices.Clone(all[g.Rank()])
				err := g.AllReduce(t.Context(), got, got)
				grouptest.Equal(t, fmt.Sprint(n, " values on ", hosts), got, want)
				if ratio := sample.RelError(got, exact) / sample.RelError(grouptest.RoundTrip("mx4:16", exact), exact); n > 1000 && ratio > 1.5 {
					t.Errorf("%s: %.2f times the error of one rounding", hosts, ratio)
				}
				return err
			})
		}
	}
}

func TestNaNCrossesBothLevels(t *testing.T) {
	inDomains(t, "aaabcc", func(g *all2all.Group) error {
		x := grouptest.Gaussian(g.Rank(), 6*160)
		x[160*((g.Rank()+2)%6)] = float32(math.NaN())
		err := g.AllReduce(t.Context(), x, x)
		for i, v := range x {
			if math.IsNaN(float64(v)) != (i%160 < 16) {
				t.Errorf("value %d of rank %d is %v", i, g.Rank(), v)
			}
		}
		return err
	})
}

// Residuals that flat calls left on every rank are paid into calls in two levels.
func TestFeedbackMovesFromOneLevelToTwo(t *testing.T) {
	const n, steps = 4000, 40
	all, feedback := inputs(4, n), make([]all2all.Feedback, 4)
	total := make([]float32, n)
	run := func(hosts string, calls int, src func(rank int) []float32) {
		inDomains(t, hosts, func(g *all2all.Group) error {
			for dst := range slices.Chunk(make([]float32, calls*n), n) {
				if err := g.AllReduce(t.Context(), dst, src(g.Rank()), all2all.WithFeedback(&feedback[g.Rank()], "w")); err != nil {
					return err
				}
				if g.Rank() == 0 {
					copy(total, grouptest.Sum("none", [][]float32{total, dst}))
				}
			}
			return nil
		})
	}
	run("aaaa", 1, func(rank int) []float32 { return all[rank] })
	run("aabb", 6, func(int) []float32 { return make([]float32, n) })
	exact := grouptest.Sum("none", all)
	if err := sample.RelError(total, exact); err > 1e-3 {
		t.Errorf("%g of the first sum is never paid", err)
	}
	run("aabb", steps-1, func(rank int) []float32 { return all[rank] })
	if err := sample.RelError(total, grouptest.Scaled(exact, steps)); err > 0.006 {
		t.Errorf("the error of %d sums is %g", steps, err)
	}
}

func TestEightRacksOf72(t *testing.T) {
	const racks, each, n = 8, 72, 576 * 32
	var hosts strings.Builder
	for rack := range racks {
		hosts.WriteString(strings.Repeat(fmt.Sprint(rack), each))
	}
	all := inputs(racks*each, n)
	want := grouptest.RoundTrip("mx4:16", grouptest.SumInLevels("mx4:16", all, func(rank int) int { return rank / each }))
	inDomains(t, hosts.String(), func(g *all2all.Group) error {
		got := all[g.Rank()]
		err := g.AllReduce(t.Context(), got, got)
		grouptest.Equal(t, "sum", got, want)
		s, between := g.Stats(), 2*(racks-1)*compress.MustParse("mx4:16").Size(1, n)/racks/each
		if ring := 4 * 2 * ((n - n/(racks*each)) / each); s.BetweenBytes != int64(between) || s.StockBetweenBytes != int64(ring) {
			t.Errorf("rank %d has %+v, not %d bytes between racks for a ring's %d", g.Rank(), s, between, ring)
		}
		return err
	})
}
