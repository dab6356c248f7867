package exchange

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
)

// baseCache holds a group's bases for the codec delta.
type baseCache struct {
	// A call holds mu for as long as it uses its bases, so that Close cannot unmap them.
	mu sync.Mutex
	// limit is as in all2all.Config.CacheBytes.
	limit int64
	cache *bases.Cache
}

// SetCache sets the limit of the bases, before the first call that needs any.
func (g *Group) SetCache(bytes int64) { g.bases.limit = bytes }

func (b *baseCache) close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.cache != nil {
		b.cache.Close()
	}
	b.cache = bases.NewCache(bases.NewBudget(0))
	return nil
}

// open makes the cache at its first use. The ranks of a domain are taken to share a host.
func (b *baseCache) open(g *Group) (err error) {
	if b.cache != nil {
		return nil
	}
	limit, domains, neighbours := int(b.limit), g.Domains(""), 0
	if limit == 0 {
		if limit, err = bases.DefaultLimit(); err != nil {
			return err
		}
	}
	for rank := range g.size {
		if domains.Of(rank) == domains.Of(g.rank) {
			neighbours++
		}
	}
	b.cache = bases.NewCache(bases.NewBudget(max(limit, 0) / neighbours))
	return nil
}

// Broadcast gives every rank the root's values.
func (g *Group) Broadcast(ctx context.Context, e Engine, values kernels.Buffer, root int, s Settings) error {
	const name = "broadcast"
	if s.Codec = cmp.Or(s.Codec, delta.Name); !plan.IsDelta(s.Codec) {
		return fmt.Errorf("a broadcast is exact, and takes the codec delta, not %.80q", s.Codec)
	}
	if root < 0 || root >= g.size {
		return g.Abort(name, fmt.Errorf("the root is %d, in a group of %d ranks", root, g.size))
	}
	return g.sendChanges(ctx, e, name, fmt.Sprintf("%d values from rank %d", values.Len, root), values, values, s,
		func(c plan.Params) *plan.Plan { return plan.BroadcastChanges(c, values.Len, root) })
}

// sendChanges runs a collective of the codec delta.
func (g *Group) sendChanges(ctx context.Context, e Engine, name, shape string, dst, src kernels.Buffer, s Settings, makePlan func(plan.Params) *plan.Plan) error {
	switch _, onHost := e.(Host); {
	case !onHost:
		return errors.New("in Go the codec delta takes only buffers in host memory")
	case s.Mean || s.Feedback != nil || s.BackwardCodec != "":
		return errors.New("the codec delta is exact, and takes no mean, error feedback or backward codec")
	case dst.DType != src.DType:
		return g.Abort(name, fmt.Errorf("the codec delta keeps every bit, so it cannot turn %v into %v", src.DType, dst.DType))
	}
	c := plan.Params{Rank: g.rank, Ranks: g.size, Domains: g.Domains(""), Source: src.DType, Target: dst.DType, Exact: format.Exact(src.DType)}
	e.Fit(&c)
	c.Link = g.adaptRounds(c.Link)
	details := fmt.Sprintf("codec delta, %v, %s", src.DType, shape)
	if c.Domains != nil {
		details += ", " + c.Domains.String()
	}
	op := &collective{signature: newSignature(name, details), plan: makePlan(c), inPlace: true}
	if err := op.check(g.rank, dst, src); err != nil {
		return g.Abort(name, err)
	}

	if !g.bases.mu.TryLock() {
		return g.Abort(name, errBusy)
	}
	defer g.bases.mu.Unlock()
	if err := g.bases.open(g); err != nil {
		return g.Abort(name, err)
	}
	poll := newSignature(name, details+", choosing a base")
	lease, err := g.bases.cache.Lend(bases.Call{
		Plan: op.plan, DType: src.DType, Values: src.Bytes(), Allocate: bases.OnHost,
		Poll: func(own int) ([]int, error) { return g.poll(ctx, &poll, own) },
	})
	if err != nil {
		return err
	}
	op.bases = lease
	return g.execute(ctx, e, op, dst, src, s)
}

// poll returns every rank's number.
func (g *Group) poll(ctx context.Context, op *signature, own int) ([]int, error) {
	numbers := slices.Repeat([]int{own}, g.size)
	return numbers, g.run(ctx, op, func(c *Call) error {
		return c.exchangeWithAll(binary.LittleEndian.AppendUint64(nil, uint64(own)), 8, func(peer int, payload []byte) {
			numbers[peer] = int(binary.LittleEndian.Uint64(payload))
		})
	})
}
