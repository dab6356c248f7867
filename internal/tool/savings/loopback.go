package savings

import (
	"context"
	"crypto/rand"
	"math"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

// Each of the two ranks has two tensors of 32 MiB, which together outgrow a cache.
const loopbackRows, loopbackCols, loopbackCalls = 2048, 4096, 11

// LoopbackWork times real exchanges between two ranks of this process, each
// sending the other this share of its tensor. On a CPU, checksums, encryption
// and sockets cost about as much as the kernels, whose speed alone would
// promise too much.
func LoopbackWork(ctx context.Context, codecs []compress.Codec, share float64) ([]Work, error) {
	var listeners [2]net.Listener
	cfg := grpcnet.Config{Session: rand.Text(), Secret: []byte(rand.Text())}
	for rank := range listeners {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer listener.Close()
		listeners[rank], cfg.Peers = listener, append(cfg.Peers, grpcnet.Peer{Addr: listener.Addr().String(), Host: "localhost"})
	}
	var work [2][]Work
	ranks, ctx := errgroup.WithContext(ctx)
	for rank, listener := range listeners {
		ranks.Go(func() error {
			cfg := cfg
			cfg.Rank = rank
			link, err := grpcnet.Connect(ctx, listener, cfg)
			if err != nil {
				return err
			}
			group := all2all.NewGroup(link, all2all.Config{})
			defer group.Close()
			work[rank], err = timeExchanges(ctx, group, codecs, share)
			return err
		})
	}
	err := ranks.Wait()
	return work[0], err
}

func timeExchanges(ctx context.Context, group *all2all.Group, codecs []compress.Codec, share float64) ([]Work, error) {
	sent := int(math.Round(share * loopbackRows))
	rows := []int{sent, sent}
	rows[group.Rank()] = loopbackRows - sent
	splits := all2all.Splits{Send: rows, Recv: rows, Width: loopbackCols}
	src, dst := sample.Gaussian(loopbackRows*loopbackCols), make([]float32, loopbackRows*loopbackCols)
	var work []Work
	for _, c := range codecs {
		times := make([]time.Duration, loopbackCalls)
		for i := range times {
			start := time.Now()
			if err := group.AllToAll(ctx, dst, src, splits, all2all.WithCodec(c.String())); err != nil {
				return nil, err
			}
			times[i] = time.Since(start)
		}
		slices.Sort(times)
		work = append(work, Work{Speed: 4 * float64(len(src)) / times[len(times)/2].Seconds(), Pipelined: true})
	}
	return work, group.Barrier(ctx)
}
