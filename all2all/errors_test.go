package all2all_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/testutil/grouptest"
	"github.com/mxcomm/mxcomm/transport"
)

func expect(t *testing.T, errs []error, kind transport.Kind, words ...string) {
	t.Helper()
	for rank, err := range errs {
		var failure *transport.Error
		if !errors.As(err, &failure) || failure.Kind != kind {
			t.Fatalf("rank %d: got %v, want a %s error", rank, err, kind)
		}
		for _, word := range words {
			if !strings.Contains(err.Error(), word) {
				t.Errorf("rank %d: %q lacks %q", rank, err, word)
			}
		}
	}
}

func forward(ctx context.Context, g *all2all.Group, l all2all.Layout, opts ...all2all.Option) error {
	pooled, err := g.Pooled(l, opts...)
	if err != nil {
		return err
	}
	rows, cols := 0, 0
	for rank := range l.Batch {
		rows, cols = rows+l.Batch[rank], cols+l.Dims[rank]
	}
	return pooled.Forward(ctx, make([]float32, l.Batch[g.Rank()]*cols), make([]float32, rows*l.Dims[g.Rank()]))
}

func TestDisagreementNamesBothSidesOnEveryRank(t *testing.T) {
	ctx := t.Context()
	for _, rows := range []int{2, 20_000} {
		usual := all2all.Layout{Batch: []int{rows, rows, rows}, Dims: []int{8, 8, 16}}
		odd := func(usual, odd func(*all2all.Group) error) []error {
			return grouptest.Run(transport.InProcess(3), all2all.Config{}, func(g *all2all.Group) error {
				if g.Rank() == 2 {
					return odd(g)
				}
				return usual(g)
			})
		}
		plain := func(g *all2all.Group) error { return forward(ctx, g, usual) }
		expect(t, odd(plain, func(g *all2all.Group) error {
			return forward(ctx, g, all2all.Layout{Batch: usual.Batch, Dims: []int{8, 16, 8}})
		}), transport.Mismatch, "dims [8 8 16]", "dims [8 16 8]", "rank 2")
		// The same number of bytes, so only the name can tell.
		expect(t, odd(plain, func(g *all2all.Group) error {
			return forward(ctx, g, usual, all2all.WithCodec("mx4:8:floor"))
		}), transport.Mismatch, "codec mx4:8,", "codec mx4:8:floor")
		// Both texts are known by now, and neither travels.
		after := func(f func(*all2all.Group) error) func(*all2all.Group) error {
			return func(g *all2all.Group) error {
				if err := errors.Join(plain(g), g.Barrier(ctx)); err != nil {
					return err
				}
				return f(g)
			}
		}
		expect(t, odd(after(plain), after(func(g *all2all.Group) error { return g.Barrier(ctx) })),
			transport.Mismatch, "is pooled forward (codec", "is barrier", "#3")
	}
}

func TestOneWrongSplitFailsEveryRank(t *testing.T) {
	errs := grouptest.Run(transport.InProcess(4), all2all.Config{}, func(g *all2all.Group) error {
		splits, dst := all2all.Splits{Send: []int{7, 7, 7, 7}, Recv: []int{7, 7, 7, 7}}, make([]float32, 28)
		if g.Rank() == 1 {
			splits.Recv[3], dst = 6, dst[:27] // one group either way
		}
		return g.AllToAll(t.Context(), dst, make([]float32, 28), splits)
	})
	expect(t, errs, transport.Mismatch, "rank 3 sends 7 values to rank 1, which expects 6")
}

func TestLongLayoutsShowWhereTheyDiffer(t *testing.T) {
	errs := grouptest.Run(transport.InProcess(100), all2all.Config{}, func(g *all2all.Group) error {
		l := all2all.Layout{Batch: slices.Repeat([]int{0}, 100), Dims: slices.Repeat([]int{1024}, 100)}
		l.Dims[70] = 111 + 111*(g.Rank()%2)
		return forward(t.Context(), g, l)
	})
	expect(t, errs[:1], transport.Mismatch, "1024 111 1024", "1024 222 1024")
	if n := len(errs[0].Error()); n > 700 {
		t.Errorf("an error of %d bytes", n)
	}
}

func TestMissingRankIsNamed(t *testing.T) {
	for _, values := range []int{4, 8 << 20} {
		links := transport.InProcess(4)
		errs := grouptest.Run(links, all2all.Config{}, func(g *all2all.Group) error {
			ctx, dst := t.Context(), make([]float32, values)
			if err := g.Barrier(ctx); err != nil {
				return err
			}
			if g.Rank() == 2 {
				<-links[2].Done()
				return g.Err()
			}
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			return g.AllToAll(ctx, dst, make([]float32, values), all2all.Splits{})
		})
		expect(t, errs, transport.Timeout, "timeout: rank 2 (last call: #1, barrier", "did not start the call")
		if !errors.Is(errs[0], context.DeadlineExceeded) {
			t.Errorf("%v is no DeadlineExceeded", errs[0])
		}
	}
}

func TestBadArgumentsEndTheGroupAtOnce(t *testing.T) {
	ctx := t.Context()
	canceled, cancel := context.WithCancel(ctx)
	cancel()
	buffer := func(n int) []float32 { return make([]float32, n) }
	even := all2all.Splits{}
	for word, call := range map[string]func(g *all2all.Group) error{
		"the source has 15 values": func(g *all2all.Group) error {
			return g.AllToAll(ctx, buffer(16), buffer(15), all2all.Splits{Send: []int{8, 8}})
		},
		"the destination has 3 values": func(g *all2all.Group) error { return g.AllGather(ctx, buffer(3), buffer(2)) },
		"and the destination 3":        func(g *all2all.Group) error { return g.AllReduce(ctx, buffer(3), buffer(2)) },
		"Send has 1 entries for 2":     func(g *all2all.Group) error { return g.AllToAll(ctx, nil, nil, all2all.Splits{Send: []int{0}}) },
		"Recv[1] is -1":                func(g *all2all.Group) error { return g.AllToAll(ctx, nil, nil, all2all.Splits{Recv: []int{1, -1}}) },
		"over 2^48 values": func(g *all2all.Group) error {
			return g.AllToAll(ctx, nil, nil, all2all.Splits{Send: []int{1 << 32, 0}, Width: 1 << 32})
		},
		"do not divide among 2":   func(g *all2all.Group) error { return g.AllToAll(ctx, buffer(3), buffer(3), even) },
		"itself 1 values":         func(g *all2all.Group) error { return g.AllToAll(ctx, buffer(4), buffer(2), even) },
		"overlap":                 func(g *all2all.Group) error { b := buffer(4); return g.AllToAll(ctx, b, b, even) },
		"destination overlap":     func(g *all2all.Group) error { b := buffer(5); return g.AllReduce(ctx, b[1:], b[:4]) },
		"mxcomm.Join":             func(g *all2all.Group) error { return g.AllReduce(ctx, nil, nil, all2all.WithCodec(" Auto")) },
		"is for pooled exchanges": func(g *all2all.Group) error { return g.AllReduce(ctx, nil, nil, all2all.WithBackwardCodec("none")) },
		"over the limit":          func(g *all2all.Group) error { _, err := g.Share(ctx, make([]byte, 1<<20+1)); return err },
		"canceled":                func(g *all2all.Group) error { return g.Barrier(canceled) },
	} {
		links := transport.InProcess(2)
		errs := grouptest.Run(links, all2all.Config{}, func(g *all2all.Group) error {
			if g.Rank() == 0 {
				<-links[0].Done()
			} else if err := call(g); err == nil {
				_ = links[1].Fail(transport.Error{Detail: "no error"})
			}
			return g.Barrier(ctx) // a failed group stays failed
		})
		kind := transport.Aborted
		if word == "canceled" {
			kind = transport.Canceled
		}
		expect(t, errs, kind, "rank 1", word)
	}
}

func TestBadLayoutLeavesTheGroupWorking(t *testing.T) {
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		for word, l := range map[string]all2all.Layout{
			"Batch has 1 entries": {Batch: []int{1}, Dims: []int{1, 1}},
			"Dims[0] is -8":       {Batch: []int{1, 1}, Dims: []int{-8, 1}},
			"over 2^48":           {Batch: []int{1 << 40, 1}, Dims: []int{1 << 40, 1}},
		} {
			if _, err := g.Pooled(l); err == nil || !strings.Contains(err.Error(), word) {
				t.Errorf("got %v, want %q", err, word)
			}
		}
		return g.Barrier(t.Context())
	})
}

func TestCallsFromTwoGoroutinesAreRefused(t *testing.T) {
	g := all2all.NewGroup(transport.InProcess(2)[0], all2all.Config{})
	defer g.Close()
	other := make(chan error)
	go func() { other <- g.Barrier(t.Context()) }()
	expect(t, []error{g.Barrier(t.Context()), <-other}, transport.Aborted, "another goroutine")
}

func TestAMistypedCodecLeavesTheGroupWorking(t *testing.T) {
	grouptest.Must(t, 2, func(g *all2all.Group) error {
		values := []float32{1234 + float32(g.Rank())}
		for _, name := range []string{"mx5", "auto:lots", "fp8:3"}[:3*g.Rank()] {
			for _, err := range []error{
				g.AllReduce(t.Context(), values, values, all2all.WithCodec(name)),
				g.AllToAll(t.Context(), nil, nil, all2all.Splits{}, all2all.WithCodec(name)),
			} {
				if err == nil || g.Err() != nil {
					t.Errorf("%s: the call gave %v, and the group %v", name, err, g.Err())
				}
			}
		}
		err := g.AllReduce(t.Context(), values, values)
		if values[0] != 2469 {
			t.Errorf("1234 + 1235 = %v", values[0])
		}
		return err
	})
}
