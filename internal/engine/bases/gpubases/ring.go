package gpubases

import (
	"cmp"
	"errors"

	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// ring is GPU memory in equal slots, which the chunks of one call after another take in turn.
type ring struct {
	context *driver.Context
	address uintptr
	bytes   int
	// slots may be more than the current layout has.
	slots []*slot
	layout
	// first is the slot of the current call's first chunk, and taken counts the chunks that have had one since.
	first, taken int
}

type layout struct{ count, slotBytes int }

type slot struct {
	// bases is the Lease.Address whose values were last here.
	bases uintptr
	// ready follows the upload, and free the write-back.
	ready, free driver.Event
}

func (r *ring) close() error {
	errs := []error{r.context.Free(r.address)}
	for _, slot := range r.slots {
		errs = append(errs, r.context.DestroyEvent(slot.ready), r.context.DestroyEvent(slot.free))
	}
	return errors.Join(errs...)
}

// reserve makes room for a layout. Settle waits until the old memory is idle.
func (r *ring) reserve(l layout, settle func() error) (err error) {
	for len(r.slots) < l.count {
		added := new(slot)
		for _, event := range []*driver.Event{&added.ready, &added.free} {
			if *event, err = r.context.NewEvent(); err != nil {
				return err
			}
		}
		r.slots = append(r.slots, added)
	}
	if l.count*l.slotBytes <= r.bytes {
		return nil
	}
	// The larger comes first, so that the calls that fit the old one can go on if there is no room.
	address, err := r.context.Alloc(l.count * l.slotBytes)
	if err != nil {
		return err
	}
	old := r.address
	r.address, r.bytes = address, l.count*l.slotBytes
	return cmp.Or(settle(), r.context.Free(old))
}

// begin starts a call on some bases. It holds the uploads back while an earlier call is
// writing those bases to the host, or is using any slot of another layout.
func (r *ring) begin(l layout, bases uintptr, up driver.Stream) (err error) {
	for _, slot := range r.slots[:r.count] {
		if slot.bases == bases || l != r.layout {
			err = cmp.Or(err, r.context.StreamWait(up, slot.free))
		}
	}
	r.layout, r.first, r.taken = l, (r.first+r.taken)%max(l.count, 1), 0
	return err
}

// take gives the call's next chunk its slot, and holds the uploads back until that is free.
func (r *ring) take(bases uintptr, up driver.Stream) error {
	slot := r.slot(r.taken)
	slot.bases = bases
	r.taken++
	return r.context.StreamWait(up, slot.free)
}

func (r *ring) slot(chunk int) *slot { return r.slots[(r.first+chunk)%r.count] }

func (r *ring) at(chunk int) uintptr {
	return r.address + uintptr((r.first+chunk)%r.count*r.slotBytes)
}
