//go:build linux

package all2all_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

func TestInSharedMemory(t *testing.T) {
	grouptest.InSharedMemory(t,
		TestNonFiniteArrivesAsNaN, TestShare, TestNaNCrossesBothLevels, TestFeedbackMovesFromOneLevelToTwo,
		TestDisagreementNamesBothSidesOnEveryRank, TestOneWrongSplitFailsEveryRank, TestBadArgumentsEndTheGroupAtOnce,
		TestARefusedCallWritesNothing, TestAWaitEndsWithItsContextOrItsGroup, TestDeltaKeepsEveryBitAndSendsOnlyChanges)
}

func TestARefusedCallWritesNothing(t *testing.T) {
	for _, values := range []int{8, 1 << 20} {
		errs := grouptest.Run(transport.InProcess(4), all2all.Config{}, func(g *all2all.Group) error {
			splits := all2all.Splits{Send: slices.Repeat([]int{values}, 4), Recv: slices.Repeat([]int{values}, 4)}
			if g.Rank() == 3 {
				splits.Send[1]++
				splits.Send[2]--
			}
			dst := grouptest.Poison(4 * values)
			err := g.AllToAll(t.Context(), dst, make([]float32, 4*values), splits, all2all.WithCodec("int8:row"))
			grouptest.Equal(t, "the destination", dst, grouptest.Poison(4*values))
			return err
		})
		expect(t, errs, transport.Mismatch, "rank 3 sends")
	}
}

func TestAWaitEndsWithItsContextOrItsGroup(t *testing.T) {
	for _, kind := range []transport.Kind{transport.Canceled, transport.Timeout, transport.Closed} {
		links := transport.InProcess(3)
		errs := grouptest.Run(links, all2all.Config{}, func(g *all2all.Group) error {
			if err := g.Barrier(t.Context()); err != nil || g.Rank() > 0 {
				<-links[0].Done()
				return links[0].Err()
			}
			const soon = 50 * time.Millisecond
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			switch kind {
			case transport.Canceled:
				time.AfterFunc(soon, cancel)
			case transport.Closed:
				time.AfterFunc(soon, func() { g.Close() })
			default:
				var stop func()
				ctx, stop = context.WithTimeout(ctx, soon)
				defer stop()
			}
			values := make([]float32, 100)
			return g.AllReduce(ctx, values, values)
		})
		expect(t, errs, kind)
	}
}
