package exchange

import (
	"bytes"
	"context"
	"fmt"
)

// MaxShare is the most bytes that a rank can Share.
const MaxShare = 1 << 20

// Barrier returns once every rank has called it with the same name.
func (g *Group) Barrier(ctx context.Context, name string) error {
	op := newSignature(name, "")
	return g.run(ctx, &op, (*Call).Agree)
}

// Share returns every rank's data, in rank order.
func (g *Group) Share(ctx context.Context, data []byte) ([][]byte, error) {
	all, op := make([][]byte, g.size), newSignature("share", "")
	err := g.run(ctx, &op, func(c *Call) error {
		if len(data) > MaxShare {
			return fmt.Errorf("%d bytes is over the limit of %d", len(data), MaxShare)
		}
		all[g.rank] = bytes.Clone(data)
		return c.exchangeWithAll(data, anySize, func(peer int, payload []byte) { all[peer] = bytes.Clone(payload) })
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}
