//go:build linux

// Package peer tests shared memory between real processes.
package peer

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

func TestMain(m *testing.M) {
	ranks.Main(m, map[string]func() error{"compared": compared, "stressed": stressed, "held": held})
}

func number(name string) int {
	n, _ := strconv.Atoi(os.Getenv(name))
	return n
}

var codecs = []string{
	"none", "bf16", "fp16", "mx4:8", "mx4:16", "mx4:32:floor", "mx4:16:stochastic=7", "int8:32", "int8:row",
	"e4m3fn:32", "e4m3fn:row", "e5m2:128", "e4m3fnuz:32", "e5m2fnuz:row", "rot2", "rot3", "rot4", "rot5", "rot6", "rot8",
}

// noise is the source of every tensor.
var noise = grouptest.Gaussian(number("RANK"), 3<<20)

// call is a collective that any group of its size can make, with an error feedback of its own.
type call func(g *all2all.Group, f *all2all.Feedback) ([]float32, error)

// draw makes the same choices on all ranks. A large call has several chunks, or a row longer than a cell.
func draw(rng *rand.Rand, rank, size, collective int, codec string, large bool) call {
	ctx, with := context.Background(), all2all.WithCodec(codec)
	length := func() int {
		if large {
			return rng.IntN(len(noise) / size)
		}
		return max(0, rng.IntN(400)-100)
	}
	shard, whole := length(), length()*size-rng.IntN(2)
	whole = max(whole, 0)
	switch collective {
	case 0:
		splits, sent, expected := all2all.Splits{Send: make([]int, size), Recv: make([]int, size)}, 0, 0
		for pair := range size * size {
			count := length() * min(1, rng.IntN(4))
			if pair/size == rank {
				splits.Send[pair%size], sent = count, sent+count
			}
			if pair%size == rank {
				splits.Recv[pair/size], expected = count, expected+count
			}
		}
		return func(g *all2all.Group, _ *all2all.Feedback) ([]float32, error) {
			dst := grouptest.Poison(expected)
			return dst, g.AllToAll(ctx, dst, noise[:sent], splits, with)
		}
	case 1:
		l, rows, cols := grouptest.Layout(rng, size, large), 0, 0
		for peer := range size {
			l.Batch[peer] /= (size + 1) / 2
			rows, cols = rows+l.Batch[peer], cols+l.Dims[peer]
		}
		return func(g *all2all.Group, _ *all2all.Feedback) ([]float32, error) {
			pooled, err := g.Pooled(l, with, all2all.WithBackwardCodec(codec), all2all.WithMean())
			if err != nil {
				return nil, err
			}
			out, grads := grouptest.Poison(l.Batch[rank]*cols), grouptest.Poison(rows*l.Dims[rank])
			err = errors.Join(pooled.Forward(ctx, out, noise[:len(grads)]), pooled.Backward(ctx, grads, noise[:len(out)]))
			return append(out, grads...), err
		}
	case 2:
		return func(g *all2all.Group, _ *all2all.Feedback) ([]float32, error) {
			dst := grouptest.Poison(shard)
			return dst, g.ReduceScatter(ctx, dst, noise[:shard*size], with)
		}
	case 3:
		return func(g *all2all.Group, _ *all2all.Feedback) ([]float32, error) {
			dst := grouptest.Poison(shard * size)
			return dst, g.AllGather(ctx, dst, noise[:shard], with)
		}
	}
	narrow, key := make([]uint16, whole), fmt.Sprint(whole)
	for i := range narrow {
		narrow[i] = uint16(math.Float32bits(noise[i]) >> 16)
	}
	return func(g *all2all.Group, f *all2all.Feedback) ([]float32, error) {
		dst := grouptest.Poison(whole)
		if collective == 4 {
			return dst, g.AllReduceTensor(ctx, compress.Float32s(dst), compress.BFloat16s(narrow), with, all2all.WithMean())
		}
		feedback := all2all.WithFeedback(f, key)
		return dst, errors.Join(g.AllReduce(ctx, dst, noise[:whole], with, feedback), g.AllReduce(ctx, dst, dst, with, feedback))
	}
}

// compared makes every collective under every codec on two groups, of which the second shares no memory.
func compared() error {
	var groups [2]*all2all.Group
	var feedback [2]all2all.Feedback
	for i, route := range []string{"", "network"} {
		g, err := mxcomm.Join(context.Background(), mxcomm.Config{Route: route, Job: fmt.Sprint("job", i), Seed: os.Getenv(fmt.Sprint("SEED", i))})
		if err != nil {
			return err
		}
		defer g.Close()
		groups[i] = g
	}
	const collectives = 6
	rank, size := groups[0].Rank(), groups[0].Size()
	rng := rand.New(rand.NewPCG(uint64(size), uint64(number("CASE"))))
	for n := range collectives * len(codecs) {
		codec := codecs[n/collectives]
		large := (n+number("CASE"))%17 == 0 || codec == "int8:row" && n%2 == number("CASE")%2
		call := draw(rng, rank, size, n%collectives, codec, large)
		got, err := call(groups[0], &feedback[0])
		if err != nil {
			return err
		}
		want, err := call(groups[1], &feedback[1])
		if err != nil {
			return err
		}
		for i := range want {
			if math.Float32bits(got[i]) != math.Float32bits(want[i]) || want[i] != want[i] {
				return fmt.Errorf("collective %d as %s: value %d of %d is %v, and over the network %v", n%collectives, codec, i, len(want), got[i], want[i])
			}
		}
	}
	ranks.Report("stats", []all2all.Stats{groups[0].Stats(), groups[1].Stats()})
	return errors.Join(groups[0].Barrier(context.Background()), groups[1].Barrier(context.Background()))
}

func TestSameBitsAsTheNetwork(t *testing.T) {
	// Each rank has a letter for its domain. A capital keeps it out of shared memory.
	for n, c := range []struct{ ranks, route string }{
		{"aa", "shared memory"},
		{"aaa", "shared memory"},
		{"aaaaaaaa", "shared memory"},
		{"ababb", "shared memory"},
		{"aaAa", "shared memory and network"},
		{"aaaBB", "shared memory and network"},
	} {
		t.Run(c.ranks, func(t *testing.T) {
			seeds := []string{fmt.Sprint("SEED0=127.0.0.1:", porttest.Free(t)), fmt.Sprint("SEED1=127.0.0.1:", porttest.Free(t)), fmt.Sprint("CASE=", n)}
			var job []*ranks.Process
			for rank, letter := range c.ranks {
				env := append(ranks.Env(rank, len(c.ranks), 0, seeds...), fmt.Sprintf("MXCOMM_DOMAIN=%c", letter|' '))
				if letter < 'a' {
					env = append(env, "MXCOMM_ROUTE=network")
				}
				job = append(job, ranks.Start(t, "compared", env...))
			}
			for rank, p := range job {
				var s []all2all.Stats
				p.Read("stats", &s)
				if c.ranks[rank] >= 'a' && s[0].Route != c.route || s[1].Route != "network" {
					t.Errorf("rank %d took the routes %q and %q", rank, s[0].Route, s[1].Route)
				}
				if c.route == "shared memory" && (s[0].WireBytes < s[0].EncodedBytes || s[0].WireBytes > s[0].EncodedBytes*102/100) {
					t.Errorf("rank %d counts %d bytes on the wire for %d encoded", rank, s[0].WireBytes, s[0].EncodedBytes)
				}
			}
			ranks.Succeeds(job...)
		})
	}
}
