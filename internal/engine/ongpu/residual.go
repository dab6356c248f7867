package ongpu

import (
	"cmp"
	"context"
	"errors"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// residual is error feedback that lives on the GPU, from its first use there
// until the group closes or a host call wants it.
type residual struct {
	g *Group
	block
}

func (e engine) Place(r *exchange.Residual) (kernels.Buffer, error) {
	g := e.g
	here, ok := r.OnDevice.(*residual)
	if !ok || here.g != g {
		if err := r.MoveToHost(); err != nil {
			return kernels.Buffer{}, err
		}
		here = &residual{g: g}
		err := g.whileOpen(func() error {
			if err := here.grow(g.context, 4*len(r.Values)); err != nil {
				return err
			}
			r.OnDevice, g.residuals[r] = here, here
			return g.copyNow(func(s driver.Stream) error { return g.context.Upload(s, here.addr, raw.Bytes(r.Values)) })
		})
		if err != nil {
			return kernels.Buffer{}, err
		}
	}
	return kernels.Buffer{Addr: here.addr, Len: len(r.Values)}, nil
}

func (r *residual) Fetch(dst []float32) error {
	g := r.g
	ctx, cancel := context.WithTimeout(context.Background(), g.core.Timeout())
	defer cancel()
	if err := poll(ctx, nil, func() (bool, error) { return g.context.QueryEvent(g.calls.Last) }); err != nil {
		return err
	}
	return g.copyNow(func(s driver.Stream) error { return g.context.Download(s, raw.Bytes(dst), r.addr) })
}

func (r *residual) Free() error { return r.free(r.g.context) }

// copyNow makes a copy and waits for it. It takes a new stream, so that no other work holds it up.
func (g *Group) copyNow(enqueue func(driver.Stream) error) error {
	s, err := g.context.NewStream()
	if err != nil {
		return err
	}
	return errors.Join(cmp.Or(enqueue(s), g.context.Synchronize(s)), g.context.DestroyStream(s))
}
