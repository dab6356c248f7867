//go:build linux

package scale

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm"
	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
	"github.com/mxcomm/mxcomm/transport"
)

// BenchmarkTransport has two processes send each other messages at once, over
// the transport and over a bare TCP connection. "swap" waits for each small
// message; "stream" sends large ones without waiting.
func BenchmarkTransport(b *testing.B) {
	for _, load := range []order{{Name: "swap", Size: 384, Wait: true}, {Name: "stream", Size: 256<<10 - transport.Spare}} {
		for _, path := range []string{"tcp", "plain", "tls"} {
			b.Run(load.Name+"/"+path, func(b *testing.B) {
				secret := map[string]string{"tls": "speed"}[path]
				job := ranks.Job(b, "speed", 2, porttest.Free(b), "MXCOMM_SECRET="+secret)
				load.Count, load.Bare = b.N, path == "tcp"
				var took time.Duration
				for _, p := range job {
					p.Tell(load)
				}
				for _, p := range job {
					p.Read("took", &took)
				}
				ranks.Succeeds(job...)
				b.ReportMetric(float64(took.Nanoseconds())/float64(b.N), "ns/op")
				b.ReportMetric(float64(load.Size*b.N)/1e6/took.Seconds(), "MB/s")
			})
		}
	}
}

type order struct {
	Name        string
	Size, Count int
	Wait, Bare  bool
}

func speed() error {
	var o order
	ranks.Await(&o)
	ctx := context.Background()
	g, err := mxcomm.Join(ctx, mxcomm.Config{})
	if err != nil {
		return err
	}
	defer g.Close()
	link, peer := (*exchange.Group)(g).Link(), 1-g.Rank()
	data := make([]byte, o.Size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	check := func(got []byte) error {
		if !slices.Equal(got, data) {
			return errors.New("wrong bytes")
		}
		return nil
	}
	// Both paths fill a buffer and read one, as a codec would.
	send := func() error {
		msg := transport.NewMessage(o.Size)
		copy(msg.Data, data)
		return link.Send(ctx, peer, msg)
	}
	recv := func() error {
		msg, err := link.Recv(ctx, peer)
		if err != nil {
			return err
		}
		defer msg.Release()
		return check(msg.Data)
	}
	if o.Bare {
		conn, err := bareConnection(ctx, g)
		if err != nil {
			return err
		}
		defer conn.Close()
		out, in := make([]byte, o.Size), make([]byte, o.Size)
		send = func() error {
			copy(out, data)
			_, err := conn.Write(out)
			return err
		}
		recv = func() error {
			_, err := io.ReadFull(conn, in)
			return errors.Join(err, check(in))
		}
	}
	repeat := func(steps ...func() error) error {
		for i := range o.Count * len(steps) {
			if err := steps[i%len(steps)](); err != nil {
				return err
			}
		}
		return nil
	}
	if err := g.Barrier(ctx); err != nil {
		return err
	}
	start := time.Now()
	if o.Wait {
		err = repeat(send, recv)
	} else {
		sent := make(chan error)
		go func() { sent <- repeat(send) }()
		err = errors.Join(repeat(recv), <-sent)
	}
	ranks.Report("took", time.Since(start))
	return err
}

func bareConnection(ctx context.Context, g *all2all.Group) (net.Conn, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	addrs, err := g.Share(ctx, []byte(listener.Addr().String()))
	if err != nil {
		return nil, err
	}
	if g.Rank() == 0 {
		return listener.Accept()
	}
	return net.Dial("tcp", string(addrs[0]))
}
