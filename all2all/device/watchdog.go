package device

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mxcomm/mxcomm/internal/driver"
	"github.com/mxcomm/mxcomm/internal/exchange"
)

const (
	// watchInterval is how often calls that are still on the GPU are looked at.
	watchInterval = 10 * time.Millisecond
	// explainTime is how long the transport gets to name a rank after an error of
	// NCCL's, which seldom names one.
	explainTime = time.Second
)

// watchdog holds enqueued calls to their deadlines. When the group fails, for
// that or any reason, it aborts the communicator, whose kernels would otherwise
// wait for good and block the caller's stream.
type watchdog struct {
	d      *direct
	wake   chan struct{}
	cancel context.CancelFunc
	done   sync.WaitGroup

	mu      sync.Mutex
	pending []enqueued // oldest first
	spare   []driver.Event
}

type enqueued struct {
	name     string
	deadline time.Time
	finished driver.Event // zero while the call is still being enqueued
}

func startWatchdog(d *direct) *watchdog {
	ctx, cancel := context.WithCancel(context.Background())
	w := &watchdog{d: d, wake: make(chan struct{}, 1), cancel: cancel}
	w.done.Go(func() { w.run(ctx) })
	return w
}

// expect starts to watch a call, before it is enqueued since a full stream can
// block that. The caller runs what it returns once the call is on the stream.
func (w *watchdog) expect(c *exchange.Call, job work) (enqueuedAll func()) {
	deadline, _ := c.Context().Deadline()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending = append(w.pending, enqueued{name: job.Name(), deadline: deadline})
	select {
	case w.wake <- struct{}{}:
	default:
	}
	return func() {
		if err := w.mark(); err != nil {
			_ = w.d.core.Abort(job.Name(), err) // Wait reports it
		}
	}
}

// mark puts an event behind the newest call's transfers.
func (w *watchdog) mark() (err error) {
	w.mu.Lock()
	var e driver.Event
	if n := len(w.spare); n > 0 {
		e, w.spare = w.spare[n-1], w.spare[:n-1]
	}
	w.mu.Unlock()
	if e == 0 {
		if e, err = w.d.context.NewEvent(); err != nil {
			return err
		}
	}
	err = w.d.context.Record(w.d.stream, e)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pending[len(w.pending)-1].finished = e
	return err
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
			_ = w.d.comm.Abort() // the group has its error already
			return
		case <-wake:
			tick = time.After(watchInterval)
		case <-tick:
			tick = nil
			if oldest, err := w.check(); err != nil {
				_ = w.d.core.Settle(oldest, w.d.explain(ctx, err)) // Wait and later calls report it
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
		if _, failed := w.d.comm.Idle(); err != nil || failed != nil {
			return call.name, errors.Join(err, failed)
		}
		if !done {
			if time.Now().After(call.deadline) {
				err = fmt.Errorf("the transfer over %s did not finish: %w", w.d.name(), context.DeadlineExceeded)
			}
			return call.name, err
		}
		w.pending, w.spare = w.pending[1:], append(w.spare, call.finished)
	}
	return "", nil
}

func (w *watchdog) stop() {
	w.cancel()
	w.done.Wait()
	for _, call := range w.pending {
		w.spare = append(w.spare, call.finished)
	}
	for _, e := range w.spare {
		if e != 0 {
			_ = w.d.context.DestroyEvent(e) // fails only with a context that closing reports
		}
	}
}

// explain returns the group's failure in place of err, if one comes soon.
func (d *direct) explain(ctx context.Context, err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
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
