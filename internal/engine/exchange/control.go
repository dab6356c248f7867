package exchange

import (
	"bytes"
	"context"
	"fmt"
)

// maxShare is the most bytes that a rank can Share.
const maxShare = 1 << 20

// Barrier returns once every rank has called it with the same name.
func (g *Group) Barrier(ctx context.Context, name string) error {
	return g.run(ctx, newOp(name, ""), (*Call).Agree)
}

// Share returns every rank's data, in rank order.
func (g *Group) Share(ctx context.Context, data []byte) ([][]byte, error) {
	all := make([][]byte, g.size)
	err := g.run(ctx, newOp("share", ""), func(c *Call) error {
		if len(data) > maxShare {
			return fmt.Errorf("%d bytes is over the limit of %d", len(data), maxShare)
		}
		all[g.rank] = bytes.Clone(data)
		return c.swap(data, anySize, func(peer int, payload []byte) { all[peer] = bytes.Clone(payload) })
	})
	if err != nil {
		return nil, err
	}
	return all, nil
}
