package gpupeer

import (
	"errors"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// bells serve ranks that share an NVIDIA GPU. Processes take turns on it, so a
// gate that spins holds its peers up for milliseconds, whereas a stream that waits
// for a word gives way. The words are in host memory, where a watchdog can set them.
type bells struct {
	segment *shm.Segment
	all     []gpukernel.Bells // by receiver and sender
	address uintptr           // of all, on the device
}

func bellBytes(members int) int { return members * members * int(unsafe.Sizeof(gpukernel.Bells{})) }

// newBells also returns what openBells takes.
func newBells(c *driver.Context, members int) (*bells, string, error) {
	segment, err := shm.Create(bellBytes(members))
	if err != nil {
		return nil, "", err
	}
	b, err := register(c, members, segment)
	if err == nil {
		b.ring(false)
	}
	return b, segment.Address(), err
}

func openBells(c *driver.Context, members, own int, address string) (*bells, error) {
	segment, err := shm.Open(address, bellBytes(members), own)
	if err != nil {
		return nil, err
	}
	return register(c, members, segment)
}

func register(c *driver.Context, members int, segment *shm.Segment) (*bells, error) {
	address, err := c.Register(segment.Bytes())
	if err != nil {
		segment.Close()
		return nil, err
	}
	return &bells{segment, unsafe.Slice((*gpukernel.Bells)(unsafe.Pointer(&segment.Bytes()[0])), members*members), address}, nil
}

// ring says that all slots are free and, to wake every stream, that all are posted.
func (b *bells) ring(posted bool) {
	for i := range b.all {
		for slot := range gpukernel.Slots {
			if b.all[i].Free[slot].Store(1); posted {
				b.all[i].Posted[slot].Store(1)
			}
		}
	}
}

func (b *bells) close(c *driver.Context) error {
	defer b.segment.Close()
	return c.Unregister(b.segment.Bytes())
}

// doze enqueues the gate's signals and the waits for its bells, and leaves the gate its waits.
func (c *Call) doze() error {
	const early = gpukernel.Begins | gpukernel.PostsHeader
	signals := c.gate
	signals.Flags, c.gate.Flags = signals.Flags&(early|gpukernel.Wary)|gpukernel.Dozes, c.gate.Flags&^early
	for member := range c.members {
		before, after := &signals.Errands[member], &c.gate.Errands[member]
		before.Await, before.Acquire, after.Post, after.Release = 0, 0, 0, 0
	}
	errs := []error{c.launch(&signals)}
	wait := func(word unsafe.Pointer) {
		errs = append(errs, c.context.WaitValue(c.Stream, c.bells.address+uintptr(word)-uintptr(unsafe.Pointer(&c.bells.all[0]))))
	}
	for member, e := range c.gate.Errands[:len(c.members)] {
		own := &c.bells.all[c.own*len(c.members)+member]
		for slot := range gpukernel.Slots {
			if int(e.Await) == slot+1 {
				wait(unsafe.Pointer(&own.Posted[slot]))
			}
			if e.Acquire>>slot&1 != 0 {
				wait(unsafe.Pointer(&own.Free[slot]))
			}
		}
	}
	return errors.Join(errs...)
}
