package exchange

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// Splits divides the two buffers of an all-to-all; see all2all.Splits.
type Splits struct {
	Send, Recv []int
	Width      int
}

// AllToAll sends each rank its split of src, and fills dst with theirs.
func (g *Group) AllToAll(ctx context.Context, e Engine, dst, src kernels.Buffer, splits Splits, s Settings) error {
	const name = "all-to-all"
	s.Codec = cmp.Or(s.Codec, ForwardCodec)
	c, signature, err := g.prepare(ctx, e, name, fmt.Sprintf("width %d", splits.Width), s)
	if err != nil {
		return err
	}
	send, sendErr := split("Send", splits.Send, splits.Width, src.Len, g.size)
	recv, recvErr := split("Recv", splits.Recv, splits.Width, dst.Len, g.size)
	if err := cmp.Or(sendErr, recvErr); err != nil {
		return g.Abort(name, err)
	}
	p := plan.Exchange(c, send, recv)
	if sent, expected := send.Count(g.rank), recv.Count(g.rank); sent != expected {
		return g.Abort(name, fmt.Errorf("rank %d sends itself %d values and expects %d", g.rank, sent, expected))
	}
	signature.splits = p
	return g.execute(ctx, e, &collective{signature: signature, plan: p}, dst, src, s)
}

// split lays counts out in a buffer. Nil counts divide its length evenly.
func split(what string, counts []int, width, length, size int) (plan.Layout, error) {
	if width < 0 {
		return plan.Layout{}, fmt.Errorf("the width is %d", width)
	}
	unit := max(1, width)
	if counts == nil {
		if length%size != 0 || length/size%unit != 0 {
			return plan.Layout{}, fmt.Errorf("%s is nil, and %d values in rows of %d do not divide among %d ranks", what, length, unit, size)
		}
		counts = slices.Repeat([]int{length / size / unit}, size)
	}
	if _, err := plan.Total(what, counts, size, unit); err != nil {
		return plan.Layout{}, err
	}
	if width == 0 {
		return plan.Runs(counts), nil
	}
	return plan.Rows(counts, 1, width), nil
}
