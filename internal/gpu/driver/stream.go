package driver

import (
	"math"
	"time"
	"unsafe"
)

// Stream is a CUstream or hipStream_t. Zero is the default stream.
type Stream uintptr

// Event is a CUevent or hipEvent_t.
type Event uintptr

// NewStream returns a stream that does not synchronize with the default one.
func (c *Context) NewStream() (Stream, error) {
	const nonBlocking = 1
	s, err := c.create(streamCreate, nonBlocking)
	return Stream(s), err
}

// DestroyStream destroys a stream once its work is done, without waiting.
func (c *Context) DestroyStream(s Stream) error { return c.call(streamDestroy, uintptr(s)) }

// Synchronize waits for the stream's work.
func (c *Context) Synchronize(s Stream) error { return c.call(streamSynchronize, uintptr(s)) }

// QueryStream reports whether the stream's work is done.
func (c *Context) QueryStream(s Stream) (bool, error) { return c.query(streamQuery, uintptr(s)) }

// StreamWait makes later work on s wait for the event's latest recording.
func (c *Context) StreamWait(s Stream, e Event) error {
	return c.call(streamWait, uintptr(s), uintptr(e), 0)
}

// WaitValue makes later work on s wait until the 32 bits at an address are not 0.
// Nothing else ends that wait, and it holds up other streams' copies, so the word
// must lie where the host can write it. CUDA only.
func (c *Context) WaitValue(s Stream, address uintptr) error {
	const anyBitOf = 2
	return c.call(streamWaitValue, uintptr(s), address, math.MaxUint32, anyBitOf)
}

// Capture identifies the graph that s is being captured into, or is 0.
func (c *Context) Capture(s Stream) (uint64, error) {
	var found struct {
		id     uint64
		status int32
	}
	err := c.call(streamCapture, uintptr(s), uintptr(unsafe.Pointer(&found.status)), uintptr(unsafe.Pointer(&found.id)), 0, 0, 0)
	if err != nil || found.status == 0 {
		return 0, err
	}
	return found.id + 1, nil
}

// NewEvent returns an event that orders work, and cannot time it.
func (c *Context) NewEvent() (Event, error) {
	const disableTiming = 2
	e, err := c.create(eventCreate, disableTiming)
	return Event(e), err
}

// NewTimingEvent returns an event that Elapsed accepts.
func (c *Context) NewTimingEvent() (Event, error) {
	e, err := c.create(eventCreate, 0)
	return Event(e), err
}

// DestroyEvent destroys an event.
func (c *Context) DestroyEvent(e Event) error { return c.call(eventDestroy, uintptr(e)) }

// Record makes e stand for the work that s holds now.
func (c *Context) Record(s Stream, e Event) error {
	return c.call(eventRecord, uintptr(e), uintptr(s))
}

// QueryEvent reports whether the event's work is done.
func (c *Context) QueryEvent(e Event) (bool, error) { return c.query(eventQuery, uintptr(e)) }

// SynchronizeEvent waits for the event's work.
func (c *Context) SynchronizeEvent(e Event) error { return c.call(eventSynchronize, uintptr(e)) }

// Elapsed returns the time between two timing events whose work is done.
func (c *Context) Elapsed(start, end Event) (time.Duration, error) {
	var milliseconds float32
	err := c.call(eventElapsed, uintptr(unsafe.Pointer(&milliseconds)), uintptr(start), uintptr(end))
	return time.Duration(float64(milliseconds) * float64(time.Millisecond)), err
}

func (c *Context) query(s symbol, handle uintptr) (bool, error) {
	err := c.call(s, handle)
	if hasStatus(err, statusNotReady) {
		return false, nil
	}
	return err == nil, err
}
