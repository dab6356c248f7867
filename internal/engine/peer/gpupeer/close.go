package gpupeer

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/peer/shm"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// releaseTimeout bounds the wait, on closing, for peers to read what they were sent.
const releaseTimeout = 5 * time.Second

// Close frees the link. Its calls must have ended, or be stopped. It needs no peer: a
// window that a peer still has mapped is freed by a later Connect or Close in this
// process, or when the process ends.
func (l *Link) Close() (err error) {
	l.closing.Do(func() {
		l.watch.endDiagnoses()
		err = l.context.BesideCapture(func() error { return errors.Join(l.awaitReleases(), l.free()) })
	})
	return err
}

// awaitReleases waits until the peers have released every cell. After that none of them writes to this rank.
func (l *Link) awaitReleases() error {
	m := l.Begin(Params{Stream: l.stream, Timeout: releaseTimeout})
	m.gate.Flags = 0
	for slot := range l.Slots() {
		if err := m.Acquire(l.toAll(slot, 0)); err != nil {
			return err
		}
	}
	return errors.Join(m.flush(), l.context.Synchronize(l.stream))
}

// free undoes as much as Connect or Loopback has done.
func (l *Link) free() error {
	var errs []error
	if l.host != nil {
		l.Stop()
	}
	if l.watch != nil {
		// A graph's replay may still use the windows, and may need the watchdog to wake it.
		errs = append(errs, l.awaitDevice())
		l.watch.stop()
	}
	for member, window := range l.windows {
		if window != nil && member != l.own {
			errs = append(errs, window.Close())
		}
	}
	if l.wake != nil {
		errs = append(errs, l.context.Unregister(l.wake.memory))
	}
	errs = append(errs, l.freeOwnWindow(), freeUnmappedWindows())
	if l.host != nil {
		errs = append(errs, l.context.FreeHost(bytesOf(l.host)))
	}
	if l.stream != 0 {
		errs = append(errs, l.context.DestroyStream(l.stream))
	}
	if l.code != nil {
		errs = append(errs, l.context.UnloadModule(l.code))
	}
	l.host = nil
	return errors.Join(errs...)
}

// awaitDevice waits for all streams by freeing memory. Synchronizing the context
// would wait too, but is forbidden while another thread captures a graph.
func (l *Link) awaitDevice() error {
	address, err := l.context.Alloc(1)
	if err != nil {
		return nil // The device is full or has failed, and the rest must be freed all the same.
	}
	return l.context.Free(address)
}

// freeOwnWindow runs once this rank has unmapped its peers' windows. Freeing IPC memory
// that another process has mapped is undefined, so it waits a short time for the peers
// to unmap this one's, and otherwise leaves the window to freeUnmappedWindows.
func (l *Link) freeOwnWindow() error {
	w := exportedWindow{memory: l.windows[l.own], segment: l.segment, members: len(l.members)}
	if w.segment == nil {
		// Either no peer can have mapped the window, or it is fabric memory, whose references the driver counts.
		if w.memory == nil {
			return nil
		}
		return w.memory.Close()
	}
	w.segment.Unlock()
	for end := time.Now().Add(Tuning.UnmapTimeout); w.mappedByPeer(); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			return w.keep(l.context)
		}
	}
	return w.free()
}

// exportedWindow is the window of a closed link. Each member holds a lock on the
// segment from before it maps any window until it has unmapped them all, or has died.
type exportedWindow struct {
	memory  *driver.Shared
	segment *shm.Segment
	members int
	// context, unless nil, keeps the memory valid after the link's device is closed.
	context *driver.Context
}

// keptWindows are those that a peer still had mapped when their links closed.
var keptWindows struct {
	sync.Mutex
	list []exportedWindow
}

func (w exportedWindow) mappedByPeer() bool {
	for member := range w.members {
		if w.segment.LockedByAnother(member) {
			return true
		}
	}
	return false
}

func (w exportedWindow) keep(c *driver.Context) (err error) {
	if w.context, err = driver.Open(c.Platform, c.Index); err != nil {
		return err
	}
	keptWindows.Lock()
	defer keptWindows.Unlock()
	keptWindows.list = append(keptWindows.list, w)
	return nil
}

func (w exportedWindow) free() error {
	w.segment.Close()
	if w.context == nil {
		return w.memory.Close()
	}
	return errors.Join(w.context.BesideCapture(w.memory.Close), w.context.Close())
}

// freeUnmappedWindows frees the kept windows that no peer has mapped any more.
func freeUnmappedWindows() (err error) {
	keptWindows.Lock()
	defer keptWindows.Unlock()
	keptWindows.list = slices.DeleteFunc(keptWindows.list, func(w exportedWindow) bool {
		if w.mappedByPeer() {
			return false
		}
		err = errors.Join(err, w.free())
		return true
	})
	return err
}
