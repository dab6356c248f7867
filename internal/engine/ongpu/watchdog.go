package ongpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

const (
	// watchInterval is how often calls that are still on the GPU are looked at.
	watchInterval = 10 * time.Millisecond
	// explainTime is how long a failed transfer waits for the transport to name the
	// rank at fault, which NCCL's own errors seldom do.
	explainTime = time.Second
)

// watchdog ends the group when an enqueued call misses its deadline. When the group
// fails, for any reason and on any rank, it aborts this rank's communicators, whose
// kernels would otherwise wait forever and block the caller's stream.
type watchdog struct {
	d      *direct
	wake   chan struct{}
	cancel context.CancelFunc
	done   sync.WaitGroup

	mu      sync.Mutex
	pending []*enqueued // oldest first
	spare   []driver.Event
}

// enqueued is a call, with events that follow its first encode and its last
// transfer. The second is zero while the call is still being enqueued.
type enqueued struct {
	name              string
	deadline          time.Time
	started, finished driver.Event
}

// errNotStarted is a deadline that this rank alone has missed.
var errNotStarted = fmt.Errorf("its GPU is still busy with earlier work on the stream: %w", context.DeadlineExceeded)

func startWatchdog(d *direct) *watchdog {
	ctx, cancel := context.WithCancel(context.Background())
	w := &watchdog{d: d, wake: make(chan struct{}, 1), cancel: cancel}
	w.done.Go(func() { w.run(ctx) })
	return w
}

// enqueue runs launch, which puts a call on the streams. The call is watched from before
// that, since a full stream can block launch.
func (w *watchdog) enqueue(c *exchange.Call, stream driver.Stream, launch func() error) error {
	started, err := w.mark(stream)
	if err != nil {
		return err
	}
	call := &enqueued{name: c.Name(), started: started}
	call.deadline, _ = c.Context().Deadline()
	w.mu.Lock()
	w.pending = append(w.pending, call)
	w.mu.Unlock()
	select {
	case w.wake <- struct{}{}:
	default:
	}
	if err := launch(); err != nil {
		return err
	}
	finished, err := w.mark(w.d.stream)
	w.mu.Lock()
	defer w.mu.Unlock()
	call.finished = finished
	return err
}

// mark records an event behind the stream's work so far.
func (w *watchdog) mark(stream driver.Stream) (e driver.Event, err error) {
	w.mu.Lock()
	if n := len(w.spare); n > 0 {
		e, w.spare = w.spare[n-1], w.spare[:n-1]
	}
	w.mu.Unlock()
	if e == 0 {
		if e, err = w.d.context.NewEvent(); err != nil {
			return 0, err
		}
	}
	return e, w.d.context.Record(stream, e)
}

func (w *watchdog) run(ctx context.Context) {
	link := w.d.core.Link()
	var tick <-chan time.Time
	for {
		wake := w.wake
		if tick != nil {
			wake = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-link.Done():
			if w.d.beforeAbort != nil {
				w.d.beforeAbort()
			}
			_ = w.d.comms.abort() // the group has its error already
			return
		case <-wake:
			tick = time.After(watchInterval)
		case <-tick:
			tick = nil
			if oldest, err := w.check(); err != nil {
				_ = w.d.core.AbortAfterWait(oldest, w.d.explain(ctx, err)) // Wait and later calls report it
			} else if oldest != "" {
				tick = time.After(watchInterval)
			}
		}
	}
}

// check drops the calls that have finished, and names the oldest that has not.
func (w *watchdog) check() (oldest string, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.pending) > 0 {
		call, done := w.pending[0], false
		if call.finished != 0 {
			done, err = w.d.context.QueryEvent(call.finished)
		}
		if failed := w.d.comms.asyncError(); err != nil || failed != nil {
			return call.name, errors.Join(err, failed)
		}
		if !done {
			return call.name, w.overdue(call)
		}
		w.pending, w.spare = w.pending[1:], append(w.spare, call.started, call.finished)
	}
	return "", nil
}

func (w *watchdog) overdue(call *enqueued) error {
	if time.Now().Before(call.deadline) {
		return nil
	}
	if started, err := w.d.context.QueryEvent(call.started); !started {
		return cmp.Or(err, errNotStarted)
	}
	return fmt.Errorf("its transfer over %s waits for another rank's GPU or link: %w", w.d.name(), context.DeadlineExceeded)
}

func (w *watchdog) stop() {
	w.cancel()
	w.done.Wait()
	for _, call := range w.pending {
		w.spare = append(w.spare, call.started, call.finished)
	}
	for _, e := range w.spare {
		if e != 0 {
			_ = w.d.context.DestroyEvent(e) // fails only with a context that closing reports
		}
	}
}

// explain returns the group's failure in place of err, if one comes soon.
func (d *direct) explain(ctx context.Context, err error) error {
	if errors.Is(err, errNotStarted) {
		return err
	}
	select {
	case <-d.core.Link().Done():
		return d.core.Link().Err()
	case <-ctx.Done():
	case <-time.After(explainTime):
	}
	return err
}
