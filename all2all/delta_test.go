package all2all_test

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

var withDelta = all2all.WithCodec("delta")

// trained returns bfloat16 weights after some steps at a rate of 1e-4.
func trained(seed, count, steps int) []uint16 {
	random, weights := rand.New(rand.NewPCG(uint64(seed), 1)), make([]uint16, count)
	for i := range weights {
		w := 0.028*random.NormFloat64() + 2.5e-5*float64(steps)*random.NormFloat64()
		weights[i] = uint16(math.Float32bits(float32(w)) >> 16)
	}
	return weights
}

func inHosts(hosts string) all2all.Config {
	return all2all.Config{Domain: func(rank int) string { return hosts[rank : rank+1] }}
}

func mustAll(t *testing.T, errs []error) {
	t.Helper()
	for rank, err := range errs {
		if err != nil {
			t.Fatalf("rank %d: %v", rank, err)
		}
	}
}

// gatherAndBroadcast sends one tensor both ways, and returns the bytes that this rank has sent for it.
func gatherAndBroadcast(t *testing.T, g *all2all.Group, whole []uint16) (sent all2all.Stats, err error) {
	before, shard, root := g.Stats(), len(whole)/g.Size(), g.Size()-1
	gathered, received := make([]uint16, len(whole)), make([]uint16, shard)
	own := gathered[g.Rank()*shard:][:shard]
	if copy(own, whole[g.Rank()*shard:]); g.Rank() == root {
		copy(received, whole)
	}
	if err := g.AllGatherTensor(t.Context(), compress.BFloat16s(gathered), compress.BFloat16s(own), withDelta); err != nil {
		return sent, err
	}
	if err := g.BroadcastTensor(t.Context(), compress.BFloat16s(received), root); err != nil {
		return sent, err
	}
	if !slices.Equal(gathered, whole) || !slices.Equal(received, whole[:shard]) {
		return sent, fmt.Errorf("%d values have not arrived bit for bit", len(whole))
	}
	sent = g.Stats()
	sent.BetweenBytes, sent.UncachedBytes = sent.BetweenBytes-before.BetweenBytes, sent.UncachedBytes-before.UncachedBytes
	return sent, nil
}

func TestDeltaKeepsEveryBitAndSendsOnlyChanges(t *testing.T) {
	const shard = 18*delta.TileValues + 5 // two chunks
	for _, hosts := range []string{"a", "ab", "aab", "abab", "aaaa"} {
		steps := [][]uint16{trained(1, len(hosts)*shard, 0), trained(1, len(hosts)*shard, 1)}
		mustAll(t, grouptest.Run(transport.InProcess(len(hosts)), inHosts(hosts), func(g *all2all.Group) error {
			// A shard crosses to the other host once, and the root sends two.
			crossings := float64(min(strings.Count(hosts, "b"), 1) * shard * (1 + (g.Rank()+1)/g.Size()))
			for i, bits := range [][2]float64{{16, 16.32}, {1, 2.1}, {0, 0.02}} {
				sent, err := gatherAndBroadcast(t, g, steps[min(i, 1)])
				if err != nil {
					return err
				}
				if got := float64(8 * sent.BetweenBytes); got < bits[0]*crossings || got > bits[1]*crossings {
					return fmt.Errorf("on %s, call %d sent %v bits a value", hosts, i, got/crossings)
				}
			}
			for _, count := range []int{0, 1} {
				if _, err := gatherAndBroadcast(t, g, trained(2, count*g.Size(), 0)); err != nil {
					return err
				}
			}
			nans := grouptest.Poison(1000)
			got := append(make([]float32, 1000*min(g.Rank(), 1)), nans...)[:1000]
			err := g.Broadcast(t.Context(), got, 0)
			grouptest.Equal(t, "NaNs", got, nans)
			return err
		}))
	}
}

func TestDeltaWithoutACacheSendsValuesWhole(t *testing.T) {
	mustAll(t, grouptest.Run(transport.InProcess(2), all2all.Config{CacheBytes: -1}, func(g *all2all.Group) error {
		for range 3 {
			sent, err := gatherAndBroadcast(t, g, trained(1, 2*delta.TileValues, 0))
			if want := int64(2 * delta.TileValues * (1 + g.Rank())); err != nil || sent.UncachedBytes != want {
				return fmt.Errorf("%d bytes had no base, expected %d: %w", sent.UncachedBytes, want, err)
			}
		}
		return nil
	}))
}

func TestDeltaIsRefusedWhereItHasNoMeaning(t *testing.T) {
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		a, b := make([]float32, 64), make([]float32, 64)
		for words, err := range map[string]error{
			"only an all-gather or a broadcast": g.AllReduce(t.Context(), a, b, withDelta),
			"so it serves only":                 g.AllToAll(t.Context(), a, b, all2all.Splits{}, withDelta),
			"takes no mean":                     g.AllGather(t.Context(), a, b[:32], withDelta, all2all.WithMean()),
			"a broadcast is exact":              g.Broadcast(t.Context(), a, 0, all2all.WithCodec("mx4")),
		} {
			if err == nil || !strings.Contains(err.Error(), words) {
				t.Errorf("expected an error that says %q, got %v", words, err)
			}
		}
		return g.Barrier(t.Context())
	})
	errs := grouptest.Run(transport.InProcess(2), all2all.Config{}, func(g *all2all.Group) error {
		return g.Broadcast(t.Context(), make([]float32, 64), g.Rank())
	})
	expect(t, errs, transport.Mismatch, "64 values from rank 1")
}

// damaging changes one byte of every long message that its rank sends, counted from the end.
type damaging struct {
	transport.Transport
	fromEnd int
}

func (d damaging) Send(ctx context.Context, peer int, m *transport.Message) error {
	if len(m.Data) > 1000 {
		m.Data[len(m.Data)-d.fromEnd] ^= 0x10
	}
	return d.Transport.Send(ctx, peer, m)
}

func TestADamagedDeltaMessageNamesItsSender(t *testing.T) {
	const count = 2000
	length := delta.Unchanged(count) + 2*4 + 2*count // Its two blocks are raw.
	for words, fromEnd := range map[string]int{"fail their checksum": 3, "lengths are damaged": length - 1} {
		links := transport.InProcess(2)
		links[1] = damaging{links[1], fromEnd}
		errs := grouptest.Run(links, all2all.Config{}, func(g *all2all.Group) error {
			return cmp.Or(g.BroadcastTensor(t.Context(), compress.BFloat16s(trained(1, count, 0)), 1), g.Barrier(t.Context()))
		})
		expect(t, errs, transport.Corrupt, "what rank 1 sent does not decode")
		expect(t, errs, transport.Corrupt, words)
	}
}
