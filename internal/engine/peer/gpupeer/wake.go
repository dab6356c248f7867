package gpupeer

import (
	"errors"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// wakeFlags serve ranks that share an NVIDIA GPU. Processes take turns on it, so a
// gate that spins holds its peers up for milliseconds, whereas a stream that waits
// for a word gives way. The words are in host memory, where a watchdog can set them.
type wakeFlags struct {
	memory  []byte
	pairs   []gpukernel.WakeFlags // the memory, by receiver and sender
	address uintptr               // of the memory, on the device
}

func wakeFlagBytes(members int) int {
	return members * members * int(unsafe.Sizeof(gpukernel.WakeFlags{}))
}

// registerWakeFlags lets the device reach flags that lie in memory which all members share.
func registerWakeFlags(c *driver.Context, members int, memory []byte) (*wakeFlags, error) {
	address, err := c.Register(memory)
	if err != nil {
		return nil, err
	}
	return &wakeFlags{memory, unsafe.Slice((*gpukernel.WakeFlags)(unsafe.Pointer(&memory[0])), members*members), address}, nil
}

// set marks all slots free. With posted it marks them posted too, which wakes every stream.
func (w *wakeFlags) set(posted bool) {
	for i := range w.pairs {
		for slot := range gpukernel.Slots {
			if w.pairs[i].Free[slot].Store(1); posted {
				w.pairs[i].Posted[slot].Store(1)
			}
		}
	}
}

// waitOnStream enqueues the pending gate's signals as a gate of their own, and then
// the stream's waits for the wake flags. The pending gate keeps only its waits, which
// will be over by the time that it runs.
func (m *Medium) waitOnStream() error {
	const moved = gpukernel.BeginsCall | gpukernel.PostsHeader
	const copied = gpukernel.ChecksStop
	signals := m.gate
	signals.Flags, m.gate.Flags = signals.Flags&(moved|copied)|gpukernel.PrecedesStreamWait, m.gate.Flags&^moved
	for member := range m.members {
		before, after := &signals.Actions[member], &m.gate.Actions[member]
		before.Await, before.Acquire, after.Post, after.Release = 0, 0, 0, 0
	}
	errs := []error{m.launch(&signals)}
	wait := func(word unsafe.Pointer) {
		errs = append(errs, m.context.WaitValue(m.Stream, m.wake.address+uintptr(word)-uintptr(unsafe.Pointer(&m.wake.pairs[0]))))
	}
	for member, actions := range m.gate.Actions[:len(m.members)] {
		own := &m.wake.pairs[m.own*len(m.members)+member]
		for slot := range gpukernel.Slots {
			if int(actions.Await) == slot+1 {
				wait(unsafe.Pointer(&own.Posted[slot]))
			}
			if actions.Acquire>>slot&1 != 0 {
				wait(unsafe.Pointer(&own.Free[slot]))
			}
		}
	}
	return errors.Join(errs...)
}
