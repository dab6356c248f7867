package device

import (
	"context"
	"errors"
	"math/bits"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// staged is the route through pinned host memory. It runs the same pipeline as
// host buffers do, and so puts the same bytes on the wire.
type staged struct {
	*Group
	stages [exchange.Workers]stage
	own    block
}

// ownBytes is how much of a rank's own piece is encoded at a time. It exceeds
// the longest row that the pipeline takes.
const ownBytes = 8 << 20

// stage holds one worker's chunk on both sides of the bus.
type stage struct {
	device block
	pinned []byte
	idle   driver.Event // follows the last use of either
}

func (*staged) name() string { return "" }
func (*staged) stop() error  { return nil }

func (s *staged) move(c *exchange.Call, w work) error {
	return c.Pipeline(&stagedCoder{s, c.Context(), w})
}

func (s *staged) free() error {
	errs := []error{s.own.free(s.context)}
	for i := range s.stages {
		st := &s.stages[i]
		errs = append(errs, st.device.free(s.context), s.context.FreeHost(st.pinned))
		if st.idle != 0 {
			errs = append(errs, s.context.DestroyEvent(st.idle))
		}
	}
	return errors.Join(errs...)
}

type stagedCoder struct {
	*staged
	ctx context.Context
	w   work
}

// take returns the worker's stage, idle and large enough.
func (s *stagedCoder) take(worker, bytes int) (st *stage, err error) {
	st = &s.stages[worker]
	if st.idle == 0 {
		if st.idle, err = s.context.NewEvent(); err != nil {
			return nil, err
		}
	}
	if err := s.await(s.ctx, st.idle); err != nil || bytes <= len(st.pinned) {
		return st, err
	}
	size := max(256<<10, 1<<bits.Len(uint(bytes-1))) // pinning is slow, so grow seldom
	pinned := st.pinned
	st.pinned = nil
	if err := errors.Join(s.context.FreeHost(pinned), st.device.grow(s.context, size)); err != nil {
		return nil, err
	}
	st.pinned, err = s.context.AllocHost(size)
	return st, err
}

// Keep leaves a rank's own piece on the GPU, and waits for nothing.
func (s *stagedCoder) Keep(out, in exchange.Leg) (bool, error) {
	if err := s.own.grow(s.context, ownBytes); err != nil {
		return false, err
	}
	cuts, count := exchange.Cut([]exchange.Leg{out, in}, ownBytes)
	for k := range count {
		from, to := cuts[0].At(k), cuts[1].At(k)
		encoded := gpu.Buffer{Ptr: s.own.addr, Len: from.Bytes()}
		if err := s.w.encode(from.Codec, encoded, []compress.Piece{from.Piece}); err != nil {
			return false, err
		}
		if err := s.w.decode(to.Codec, encoded, []compress.Piece{to.Piece}, compress.DecodeOptions{Factor: s.w.Factor}); err != nil {
			return false, err
		}
	}
	return true, nil
}

func (s *stagedCoder) Encode(worker int, dst []byte, chunk exchange.Leg) error {
	st, err := s.take(worker, len(dst))
	if err != nil {
		return err
	}
	stream := driver.Stream(s.w.stream)
	if err := s.w.encode(chunk.Codec, gpu.Buffer{Ptr: st.device.addr, Len: len(dst)}, []compress.Piece{chunk.Piece}); err != nil {
		return err
	}
	if err := errors.Join(s.context.Download(stream, st.pinned[:len(dst)], st.device.addr), s.context.Record(stream, st.idle)); err != nil {
		return err
	}
	if err := s.await(s.ctx, st.idle); err != nil {
		return err
	}
	copy(dst, st.pinned)
	return nil
}

func (s *stagedCoder) Decode(worker int, src []byte, chunk exchange.Leg, o compress.DecodeOptions) error {
	st, err := s.take(worker, len(src))
	if err != nil {
		return err
	}
	stream := driver.Stream(s.w.stream)
	if err := s.context.Upload(stream, st.device.addr, st.pinned[:copy(st.pinned, src)]); err != nil {
		return err
	}
	err = s.w.decode(chunk.Codec, gpu.Buffer{Ptr: st.device.addr, Len: len(src)}, []compress.Piece{chunk.Piece}, o)
	return errors.Join(err, s.context.Record(stream, st.idle))
}
