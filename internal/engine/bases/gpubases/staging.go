package gpubases

import (
	"cmp"
	"errors"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// staging brings each chunk's bases from pinned host memory to a slot on the GPU, and takes
// back those that have changed. Kernels could reach the host's memory themselves, but would
// keep the GPU's cores from the model for as long as the bus takes. The copy engines do not.
//
// Its methods do nothing on a nil staging, and nothing for a chunk with no base.
type staging struct {
	context  *driver.Context
	up, down driver.Stream
	slots    []*slot
	// next is the slot for the next call's first chunk, and first that of the current call's.
	next, first int
}

type slot struct {
	address uintptr
	bytes   int
	// bases is the Lease.Address whose values were last here.
	bases uintptr
	// own and all follow the uploads of this rank's base and of all, and free the write-back.
	own, all, free driver.Event
}

func newStaging(context *driver.Context) (s *staging, err error) {
	s = &staging{context: context}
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
	c := s.context
	errs := []error{c.DestroyStream(s.up), c.DestroyStream(s.down)}
	for _, slot := range s.slots {
		errs = append(errs, c.Free(slot.address), c.DestroyEvent(slot.own), c.DestroyEvent(slot.all), c.DestroyEvent(slot.free))
	}
	return errors.Join(errs...)
}

func partBytes(shards *plan.Shards, valueBytes int) int {
	return (shards.Chunk*valueBytes + 255) &^ 255
}

// reserve makes a slot for each chunk in flight, and one more for a chunk that is being written back.
func (s *staging) reserve(shards *plan.Shards, valueBytes int) (err error) {
	for len(s.slots) < shards.Lag+2 {
		added := new(slot)
		for _, event := range []*driver.Event{&added.own, &added.all, &added.free} {
			if *event, err = s.context.NewEvent(); err != nil {
				return err
			}
		}
		s.slots = append(s.slots, added)
	}
	bytes := shards.Held * partBytes(shards, valueBytes)
	for _, slot := range s.slots {
		if slot.bytes >= bytes {
			continue
		}
		// The larger comes first, so that the calls that fit the old one can go on if there is no room.
		address, err := s.context.Alloc(bytes)
		if err != nil {
			return err
		}
		old := slot.address
		slot.address, slot.bytes = address, bytes
		if err := cmp.Or(s.settle(), s.context.Free(old)); err != nil {
			return err
		}
	}
	return nil
}

func (s *staging) serves(work *plan.Changes, call *Call) bool {
	return s != nil && call.Lease.Shards.Held > 0 && work.Chunk*call.Lease.Shards.Chunk < call.Lease.Kept
}

func (s *staging) slot(work *plan.Changes) *slot { return s.slots[(s.first+work.Chunk)%len(s.slots)] }

// place is where a part's base lies on the GPU.
func (s *staging) place(work *plan.Changes, part *plan.Change, call *Call) uintptr {
	return s.slot(work).address + uintptr(part.Held*partBytes(call.Lease.Shards, call.Lease.DType.Size()))
}

func onHost(part *plan.Change, call *Call) []byte {
	address, count := call.Lease.Base(part)
	return raw.At(address, count*call.Lease.DType.Size())
}

// fetch starts the uploads of a chunk's bases, and holds the call's stream back for this rank's
// own. That one goes first, since the host waits for its message's length.
func (s *staging) fetch(work *plan.Changes, call *Call) (err error) {
	if !s.serves(work, call) {
		return nil
	}
	c := s.context
	if work.Chunk == 0 {
		err, s.first = s.reserve(call.Lease.Shards, call.Lease.DType.Size()), s.next
		// An earlier call may still be writing these bases back.
		for _, slot := range s.slots {
			if slot.bases == call.Lease.Address {
				err = cmp.Or(err, c.StreamWait(s.up, slot.free))
			}
		}
	}
	if err != nil {
		return err
	}
	slot := s.slot(work)
	slot.bases, s.next = call.Lease.Address, (s.first+work.Chunk+1)%len(s.slots)
	upload := func(part *plan.Change) error { return c.Upload(s.up, s.place(work, part, call), onHost(part, call)) }
	if err = c.StreamWait(s.up, slot.free); work.Own != nil {
		err = cmp.Or(err, upload(work.Own), c.Record(s.up, slot.own), c.StreamWait(call.Stream, slot.own))
	}
	for i := range work.Arrivals {
		err = cmp.Or(err, upload(&work.Arrivals[i]))
	}
	return cmp.Or(err, c.Record(s.up, slot.all))
}

// await holds the call's stream back until all of a chunk's bases are on the GPU.
func (s *staging) await(work *plan.Changes, call *Call) error {
	if !s.serves(work, call) {
		return nil
	}
	return s.context.StreamWait(call.Stream, s.slot(work).all)
}

// writeBack copies the bases that have changed to the host, once their kernels have ended.
// Nothing waits for that but a later upload.
func (s *staging) writeBack(work *plan.Changes, call *Call, ended driver.Event) error {
	if !s.serves(work, call) {
		return nil
	}
	err := s.context.StreamWait(s.down, ended)
	download := func(part *plan.Change, length int) {
		if length > delta.Unchanged(part.Count) {
			err = cmp.Or(err, s.context.Download(s.down, onHost(part, call), s.place(work, part, call)))
		}
	}
	if work.Own != nil {
		download(work.Own, call.Lease.Lengths.Own)
	}
	for i := range work.Arrivals {
		download(&work.Arrivals[i], call.Lease.Lengths.Arrivals[i])
	}
	return cmp.Or(err, s.context.Record(s.down, s.slot(work).free))
}
