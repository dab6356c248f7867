package gpubases

import (
	"cmp"
	"errors"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/bases"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// staging brings each chunk's bases from pinned host memory to a slot on the GPU, and takes
// back those that have changed. Kernels could reach the host's memory themselves, but would
// keep the GPU's cores from the model for as long as the bus takes. The copy engines do not.
//
// A nil staging stands for bases that lie on the GPU. Nothing is moved for a chunk with no base.
type staging struct {
	context  *driver.Context
	up, down driver.Stream
	// The bases of this rank's own shard have a ring of their own, since it is encoded a batch ahead.
	own, arrivals ring
}

func newStaging(context *driver.Context) (s *staging, err error) {
	s = &staging{context: context, own: ring{context: context}, arrivals: ring{context: context}}
	if s.up, err = context.NewStream(); err == nil {
		s.down, err = context.NewStream()
	}
	return s, err
}

func (s *staging) settle() error {
	if s == nil {
		return nil
	}
	return cmp.Or(s.context.Synchronize(s.up), s.context.Synchronize(s.down))
}

func (s *staging) close() error {
	if s == nil {
		return nil
	}
	return errors.Join(s.context.DestroyStream(s.up), s.context.DestroyStream(s.down), s.own.close(), s.arrivals.close())
}

// ahead is how many chunks beyond its batch a rank uploads its own bases. With
// no arrivals to fetch, the bus would idle while the host waits for a length.
func ahead(shards *plan.Shards) int {
	if shards.Arrivals() == 0 {
		return 1
	}
	return 0
}

// layouts have a slot for each chunk in flight, and one more for a chunk that is being written back.
func layouts(shards *plan.Shards, t format.DType) (own, arrivals layout) {
	part := bases.Stride(shards.Chunk, t)
	if shards.HoldsOwn() {
		own = layout{shards.Batch + ahead(shards) + shards.Lag + 1, part}
	}
	if shards.Arrivals() > 0 {
		arrivals = layout{shards.Lag + 2, shards.Arrivals() * part}
	}
	return own, arrivals
}

func (s *staging) reserve(shards *plan.Shards, t format.DType) error {
	own, arrivals := layouts(shards, t)
	return cmp.Or(s.own.reserve(own, s.settle), s.arrivals.reserve(arrivals, s.settle))
}

func (s *staging) serves(chunk int, lease *bases.Lease) bool {
	return s != nil && lease.Shards.Held > 0 && chunk*lease.Shards.Chunk < lease.Kept
}

// onHost returns the bases of some parts that are neighbours in host memory.
func onHost(first, last *plan.Change, lease *bases.Lease) []byte {
	start, count := lease.Base(first)
	end, _ := lease.Base(last)
	return raw.At(start, int(end-start)+count*lease.DType.Size())
}

// fetch starts the uploads for an op that begins a chunk. This rank's own
// bases go first, since the host waits for the lengths of its messages.
func (s *staging) fetch(work *plan.Changes, call *Call) error {
	lease := call.Lease
	if !s.serves(work.Chunk, lease) {
		return nil
	}
	if work.Chunk == 0 {
		if err := s.reserve(lease.Shards, lease.DType); err != nil {
			return err
		}
		own, arrivals := layouts(lease.Shards, lease.DType)
		if err := cmp.Or(s.own.begin(own, lease.Address, s.up), s.arrivals.begin(arrivals, lease.Address, s.up)); err != nil {
			return err
		}
	}
	if err := s.fetchOwn(work, lease); err != nil || len(work.Arrivals) == 0 {
		return err
	}
	return cmp.Or(
		s.arrivals.take(lease.Address, s.up),
		s.eachRun(work, call, func(int) bool { return true }, func(host []byte, gpu uintptr) error { return s.context.Upload(s.up, gpu, host) }),
		s.context.Record(s.up, s.arrivals.slot(work.Chunk).ready),
	)
}

func (s *staging) fetchOwn(work *plan.Changes, lease *bases.Lease) (err error) {
	if len(work.Encodes) == 0 {
		return nil
	}
	part, shards := *work.Own, lease.Shards
	for k := s.own.taken; k < work.Chunk+len(work.Encodes)+ahead(shards) && s.serves(k, lease) && err == nil; k++ {
		part.Offset, part.Count = k*shards.Chunk, min(shards.Chunk, shards.Values-k*shards.Chunk)
		err = cmp.Or(
			s.own.take(lease.Address, s.up),
			s.context.Upload(s.up, s.own.at(k), onHost(&part, &part, lease)),
			s.context.Record(s.up, s.own.slot(k).ready),
		)
	}
	return err
}

// eachRun moves the wanted arrivals' bases, with one copy for each run of neighbours.
func (s *staging) eachRun(work *plan.Changes, call *Call, wanted func(int) bool, move func(host []byte, gpu uintptr) error) (err error) {
	parts := work.Arrivals
	for first, last := 0, 0; first < len(parts) && err == nil; first = last + 1 {
		if last = first; !wanted(first) {
			continue
		}
		for last+1 < len(parts) && wanted(last+1) && parts[last+1].Held == parts[last].Held+1 {
			last++
		}
		err = move(onHost(&parts[first], &parts[last], call.Lease), s.arrivalBase(work, first, call))
	}
	return err
}

// ownBase returns where the base of one of this rank's parts lies on the GPU, and holds the call's stream back for it.
func (s *staging) ownBase(part *plan.Change, call *Call) (uintptr, error) {
	address, based := call.Lease.Base(part)
	if s == nil || based == 0 {
		return address, nil
	}
	chunk := part.Offset / call.Lease.Shards.Chunk
	return s.own.at(chunk), s.context.StreamWait(call.Stream, s.own.slot(chunk).ready)
}

// arrivalBase returns where the base of an op's arrival lies on the GPU.
func (s *staging) arrivalBase(work *plan.Changes, i int, call *Call) uintptr {
	address, based := call.Lease.Base(&work.Arrivals[i])
	if s == nil || based == 0 {
		return address
	}
	return s.arrivals.at(work.Chunk) + uintptr(i*bases.Stride(based, call.Lease.DType))
}

// awaitArrivals holds the call's stream back until their bases are on the GPU.
func (s *staging) awaitArrivals(work *plan.Changes, call *Call) error {
	if !s.serves(work.Chunk, call.Lease) {
		return nil
	}
	return s.context.StreamWait(call.Stream, s.arrivals.slot(work.Chunk).ready)
}

// writeBack copies the bases that have changed to the host, once their kernels have ended.
// Nothing waits for that but a later upload.
func (s *staging) writeBack(work *plan.Changes, call *Call, ended driver.Event) error {
	lease, k := call.Lease, work.Chunk
	if !s.serves(k, lease) {
		return nil
	}
	download := func(host []byte, gpu uintptr) error { return s.context.Download(s.down, host, gpu) }
	err := s.context.StreamWait(s.down, ended)
	if own := work.Own; own != nil {
		if lease.Lengths.Own > delta.Unchanged(own.Count) {
			err = cmp.Or(err, download(onHost(own, own, lease), s.own.at(k)))
		}
		err = cmp.Or(err, s.context.Record(s.down, s.own.slot(k).free))
	}
	if len(work.Arrivals) > 0 {
		changed := func(i int) bool { return lease.Lengths.Arrivals[i] > delta.Unchanged(work.Arrivals[i].Count) }
		err = cmp.Or(err, s.eachRun(work, call, changed, download), s.context.Record(s.down, s.arrivals.slot(k).free))
	}
	return err
}
