//go:build linux

package peer

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

var calls = flag.Int("calls", 100_000, "back-to-back calls in the test of stale bytes")

// value differs from call to call, pair to pair and place to place. Sums of a few are exact.
func value(call, from, to, i int) float32 { return float32((call*131 + from*17 + to*5 + i) & 0xFFFFF) }

// hammer makes calls of changing size, dawdles now and then, and checks every value.
func hammer(g *all2all.Group, calls int) error {
	const longest = 600_000 // more than the slots of a pair hold
	ctx, exact, rank, size := context.Background(), all2all.WithCodec("none"), g.Rank(), g.Size()
	together, alone := rand.New(rand.NewPCG(1, 0)), rand.New(rand.NewPCG(2, uint64(rank)))
	src, dst := make([]float32, size*longest), make([]float32, size*longest)
	for call := range calls {
		// The pauses reach each way of waiting: spinning, napping and sleeping.
		switch n := alone.IntN(4000); {
		case n == 0:
			time.Sleep(8 * time.Millisecond)
		case n < 10:
			time.Sleep(200 * time.Microsecond)
		case n < 200:
			for start := time.Now(); time.Since(start) < time.Duration(n)*200; {
			}
		}
		each, reduces := together.IntN(1<<together.IntN(11)), together.IntN(4) == 0
		if together.IntN(2000) == 0 {
			each = together.IntN(longest)
		}
		src, dst := src[:size*each], dst[:size*each]
		for i := range src {
			src[i] = value(call, rank, i/each, i%each)
		}
		var err error
		if reduces {
			err = g.AllReduce(ctx, dst, src, exact)
		} else {
			err = g.AllToAll(ctx, dst, src, all2all.Splits{}, exact)
		}
		if err != nil {
			return err
		}
		for i, got := range dst {
			want := value(call, i/each, rank, i%each)
			if reduces {
				want = 0
				for from := range size {
					want += value(call, from, i/each, i%each)
				}
			}
			if got != want {
				return fmt.Errorf("call %d: value %d of %d is %v, want %v", call, i, len(dst), got, want)
			}
		}
	}
	return nil
}

// stressed hammers, side by side, each group of GROUPS that lists this rank.
func stressed() error {
	results, joined := make(chan error), 0
	for group := range strings.FieldsSeq(os.Getenv("GROUPS")) {
		members, seed, _ := strings.Cut(group, "@")
		rank := strings.Index(members, os.Getenv("RANK"))
		if rank < 0 {
			continue
		}
		joined++
		go func() {
			g, err := mxcomm.Join(context.Background(), mxcomm.Config{Rank: rank, WorldSize: len(members), Seed: seed, Route: "peer"})
			if err == nil {
				err = errors.Join(hammer(g, number("CALLS")), g.Close())
			}
			results <- err
		}()
	}
	var err error
	for range joined {
		err = errors.Join(err, <-results)
	}
	return err
}

// stress takes groups of ranks, each rank a digit.
func stress(t *testing.T, calls int, groups ...string) {
	size := int(slices.Max([]byte(strings.Join(groups, "")))-'0') + 1
	for i := range groups {
		groups[i] += fmt.Sprint("@127.0.0.1:", porttest.Free(t))
	}
	ranks.Succeeds(ranks.Job(t, "stressed", size, 0, "GROUPS="+strings.Join(groups, " "), fmt.Sprint("CALLS=", calls))...)
}

func TestNoByteIsStale(t *testing.T) {
	stress(t, *calls, "01")
	stress(t, *calls/10, "01234")
}

func TestOverlappingGroups(t *testing.T) { stress(t, *calls/20, "012", "321") }
