// Package grouptest has what the tests of host and device collectives share:
// ranks in one process, random layouts, and the expected results, worked out
// from whole rows with no piece or chunk.
package grouptest

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"path"
	"reflect"
	"runtime"
	"sync"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/transport"
)

// route is each rank's, or nil for the transport alone.
var route func(rank int) peer.Choice

// InSharedMemory runs tests again, with the ranks of Run in shared memory: all of
// them, and then all but rank 1.
func InSharedMemory(t *testing.T, tests ...func(*testing.T)) {
	defer func() { route = nil }()
	for _, apart := range []int{-1, 1} {
		route = func(rank int) peer.Choice {
			if rank == apart {
				return peer.Network
			}
			return peer.Auto
		}
		for _, test := range tests {
			name := path.Ext(runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name())[1:]
			t.Run(fmt.Sprintf("%s/mixed=%t", name, apart >= 0), test)
		}
	}
}

// Run calls f on every rank at once, closes the groups, and returns f's errors.
func Run(links []transport.Transport, cfg all2all.Config, f func(g *all2all.Group) error) []error {
	errs := make([]error, len(links))
	var wg sync.WaitGroup
	for rank, link := range links {
		wg.Go(func() {
			g := all2all.NewGroup(link, cfg)
			defer g.Close()
			if route != nil {
				errs[rank] = (*exchange.Group)(g).ShareMemory(context.Background(), "", route(rank))
			}
			if errs[rank] == nil {
				errs[rank] = f(g)
			}
		})
	}
	wg.Wait()
	return errs
}

// Must runs f on size ranks, and fails the test on any error.
func Must(t testing.TB, size int, f func(g *all2all.Group) error) {
	t.Helper()
	for rank, err := range Run(transport.InProcess(size), all2all.Config{}, f) {
		if err != nil {
			t.Fatalf("rank %d of %d: %v", rank, size, err)
		}
	}
}

// Gaussian returns n seeded values.
func Gaussian(seed, n int) []float32 {
	rng := rand.New(rand.NewPCG(uint64(seed), 1))
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(rng.NormFloat64())
	}
	return values
}

// Poison returns n values that no decoder writes.
func Poison(n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = math.Float32frombits(0xFFABCDEF)
	}
	return values
}

// RoundTrip returns decode(encode(row)).
func RoundTrip(codec string, row []float32) []float32 {
	c := compress.MustParse(codec)
	encoded, decoded := make([]byte, c.Size(1, len(row))), make([]float32, len(row))
	if err := c.Encode(encoded, row); err != nil {
		panic(err)
	}
	if err := c.Decode(decoded, encoded); err != nil {
		panic(err)
	}
	return decoded
}

// Equal reports, through t, the first value whose bits differ.
func Equal(t testing.TB, what string, got, want []float32) {
	t.Helper()
	if len(got) != len(want) {
		t.Errorf("%s: %d values, want %d", what, len(got), len(want))
		return
	}
	for i := range got {
		if math.Float32bits(got[i]) != math.Float32bits(want[i]) {
			t.Errorf("%s: value %d of %d is %v, want %v", what, i, len(got), got[i], want[i])
			return
		}
	}
}

// Scaled returns values times factor.
func Scaled(values []float32, factor float32) []float32 {
	out := make([]float32, len(values))
	for i, v := range values {
		out[i] = v * factor
	}
	return out
}

// Sum adds the round trips of parts, in order.
func Sum(codec string, parts [][]float32) []float32 {
	sum := RoundTrip(codec, parts[0])
	for _, part := range parts[1:] {
		for i, v := range RoundTrip(codec, part) {
			sum[i] += v
		}
	}
	return sum
}

// SumInLevels is Sum of each domain's exact sum. Domains are numbered by their first ranks.
func SumInLevels(codec string, parts [][]float32, domainOf func(rank int) int) []float32 {
	var members [][][]float32
	for rank, part := range parts {
		if domainOf(rank) == len(members) {
			members = append(members, nil)
		}
		members[domainOf(rank)] = append(members[domainOf(rank)], part)
	}
	sums := make([][]float32, len(members))
	for domain := range sums {
		sums[domain] = Sum("none", members[domain])
	}
	return Sum(codec, sums)
}
