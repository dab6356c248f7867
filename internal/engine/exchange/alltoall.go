package exchange

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/compress"
)

const (
	// ForwardCodec is the default for activations, BackwardCodec for gradients.
	ForwardCodec, BackwardCodec = "mx4:8", "mx4:16"

	// maxValues bounds a tensor, far above any memory and far below overflow.
	maxValues = 1 << 48
)

// Splits divides the two buffers of an all-to-all; see all2all.Splits.
type Splits struct {
	Send, Recv []int
	Width      int
}

// AllToAll sends each rank its split of src, and fills dst with theirs.
func (g *Group) AllToAll(ctx context.Context, e Engine, dst, src Buffer, splits Splits, s Settings) error {
	const name = "all-to-all"
	policy, err := g.Policy(ctx, e, cmp.Or(s.Codec, ForwardCodec))
	if err != nil {
		return err
	}
	op := g.describe(name, e, policy, s.Mean, fmt.Sprintf("width %d", splits.Width))
	send, srcLen, sendErr := splitPieces("Send", splits.Send, splits.Width, src.Len, g.size)
	recv, dstLen, recvErr := splitPieces("Recv", splits.Recv, splits.Width, dst.Len, g.size)
	if err := cmp.Or(sendErr, recvErr, s.refuseBackward()); err != nil {
		return g.Abort(name, err)
	}
	op.srcLen, op.dstLen = srcLen, dstLen
	g.connect(op, policy, send, recv)
	if sent, expected := op.Send[g.rank].values(), op.Recv[g.rank].values(); sent != expected {
		return g.Abort(name, fmt.Errorf("rank %d sends itself %d values and expects %d", g.rank, sent, expected))
	}
	for peer := range g.size {
		op.balance += mix(g.rank, peer, op.Send[peer].values()) - mix(peer, g.rank, op.Recv[peer].values())
	}
	return g.feed(ctx, e, Transfer{Op: op, Dst: dst, Src: src}, s, nil)
}

// splitPieces lays counts out in a buffer, and returns the values that they
// cover. Nil counts divide the buffer's length evenly.
func splitPieces(what string, counts []int, width, length, size int) ([]compress.Piece, int, error) {
	if width < 0 {
		return nil, 0, fmt.Errorf("the width is %d", width)
	}
	unit := max(1, width)
	if counts == nil {
		if length%size != 0 || length/size%unit != 0 {
			return nil, 0, fmt.Errorf("%s is nil, and %d values in rows of %d do not divide among %d ranks", what, length, unit, size)
		}
		counts = slices.Repeat([]int{length / size / unit}, size)
	}
	if _, err := total(what, counts, size, unit); err != nil {
		return nil, 0, err
	}
	pieces, offset := make([]compress.Piece, size), 0
	for peer, count := range counts {
		pieces[peer] = compress.Piece{Offset: offset, Rows: count, Cols: width, Stride: width}
		if width == 0 {
			pieces[peer] = row(offset, count)
		}
		offset += count * unit
	}
	return pieces, offset, nil
}

func row(offset, values int) compress.Piece {
	return compress.Piece{Offset: offset, Rows: 1, Cols: values, Stride: values}
}

// total checks a list with one count a rank, each of unit values, and sums it.
func total(what string, counts []int, size, unit int) (int, error) {
	if len(counts) != size {
		return 0, fmt.Errorf("%s has %d entries for %d ranks", what, len(counts), size)
	}
	sum := 0
	for rank, count := range counts {
		if count < 0 {
			return 0, fmt.Errorf("%s[%d] is %d", what, rank, count)
		}
		if count > maxValues/max(1, unit)-sum {
			return 0, fmt.Errorf("%s makes a tensor of over 2^48 values", what)
		}
		sum += count
	}
	return sum, nil
}

// mix hashes one split of one link, with the finalizer of SplitMix64.
func mix(from, to, values int) uint64 {
	x := uint64(values) + (uint64(from)<<32|uint64(to))*0x9E3779B97F4A7C15
	x = (x ^ x>>30) * 0xBF58476D1CE4E5B9
	x = (x ^ x>>27) * 0x94D049BB133111EB
	return x ^ x>>31
}

// describe starts an op whose text holds all that decides its bytes and results.
func (g *Group) describe(name string, e Engine, policy Policy, mean bool, shape string) *Op {
	terms := "codec " + policy.String()
	if mean {
		terms += ", mean"
	}
	if route := e.Route(); route != "" {
		terms += ", over " + route
	}
	op := newOp(name, terms+", "+shape)
	if mean {
		op.Factor = 1 / float32(g.size)
	}
	return op
}

// connect gives op its legs, each with the codec that policy chooses.
func (g *Group) connect(op *Op, policy Policy, send, recv []compress.Piece) {
	legs := make([]Leg, 2*g.size)
	op.Send, op.Recv = legs[:g.size], legs[g.size:]
	for peer := range g.size {
		op.Send[peer] = Leg{policy.Codec(g.rank, peer, send[peer].Rows, send[peer].Cols), send[peer]}
		op.Recv[peer] = Leg{policy.Codec(peer, g.rank, recv[peer].Rows, recv[peer].Cols), recv[peer]}
	}
}

func (s Settings) refuseBackward() error {
	if s.BackwardCodec != "" {
		return errors.New("WithBackwardCodec is for pooled exchanges; this call takes WithCodec")
	}
	return nil
}
