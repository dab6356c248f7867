package gpupeer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

const (
	// watchInterval is how often the gates are looked at.
	watchInterval = 10 * time.Millisecond
	// hearingTime is how long the members that live get to say whom they waited for.
	hearingTime = 250 * time.Millisecond
)

// watchdog holds the gate that waits to its patience. It learns of that gate from
// host memory, so it sees a graph's replays too, and frees the stream with no call
// of the driver, which a full stream can block.
type watchdog struct {
	*Link
	cancel context.CancelFunc
	done   sync.WaitGroup

	// waited is the patience that ran out, if any.
	waited atomic.Int64
	// failed is closed when fault is set.
	failed chan struct{}
	fault  *Fault
	// hearing runs once, or is taken by retire.
	hearing sync.Once
}

func startWatchdog(l *Link) *watchdog {
	ctx, cancel := context.WithCancel(context.Background())
	w := &watchdog{Link: l, cancel: cancel, failed: make(chan struct{})}
	w.done.Go(func() { w.run(ctx) })
	return w
}

func (w *watchdog) run(ctx context.Context) {
	status, ticker := &w.host.status, time.NewTicker(watchInterval)
	defer ticker.Stop()
	var gate uint64
	var waited time.Duration
	for last, heard := time.Now(), false; ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		// A pause of this process, perhaps with all of its peers, is no fault of theirs.
		waited, last = waited+min(time.Since(last), 10*watchInterval), time.Now()
		if now := status.Waiting.Load(); now != gate {
			gate, waited = now, 0
		} else if patience := time.Duration(gate>>32) * time.Millisecond; gate != 0 && waited >= patience {
			w.waited.Store(int64(patience))
			w.Stop()
		}
		failed := status.Failed.Load() != 0
		if w.bells != nil && (failed || status.Stop.Load() != 0) {
			w.bells.ring(true) // again and again, since a gate that has yet to fail takes its own back
		}
		if failed && !heard {
			heard = true
			w.done.Go(func() { w.hearing.Do(w.hear) })
		}
	}
}

// hear finds out whose fault it is.
func (w *watchdog) hear() {
	time.Sleep(hearingTime)
	notices := make([]uint32, len(w.members))
	if w.fetchBoxes() {
		for member := range notices {
			notices[member] = w.host.control.Boxes[member].Notice
		}
	}
	findings := w.host.status.Findings[:len(w.members)]
	w.fault = verdict(w.members, w.own, findings, notices, time.Duration(w.waited.Load()))
	close(w.failed)
}

// fetchBoxes gives up soon, because another group's work may hold the GPU's queue.
func (w *watchdog) fetchBoxes() (done bool) {
	err := w.context.BesideCapture(func() error {
		err := w.context.Download(w.stream, bytesOf(&w.host.control.Boxes), w.control())
		for end := time.Now().Add(4 * hearingTime); err == nil && !done && time.Now().Before(end); time.Sleep(time.Millisecond) {
			done, err = w.context.QueryStream(w.stream)
		}
		return err
	})
	return done && err == nil
}

// retire ends hearings, which need the window.
func (w *watchdog) retire() {
	w.hearing.Do(func() {})
}

func (w *watchdog) stop() {
	w.cancel()
	w.done.Wait()
}

// Stop makes any gate that waits fail, now or later.
func (l *Link) Stop() { l.host.status.Stop.Store(1) }

// HangUp is Stop, and tells the peers even if no gate waits.
func (l *Link) HangUp() error {
	l.Stop()
	c := l.Begin(Terms{Stream: l.stream})
	c.gate.Flags = gpukernel.Wary
	return l.context.BesideCapture(func() error { return c.launch(&c.gate) })
}

// Failed is closed once a gate has failed, and Err knows why.
func (l *Link) Failed() <-chan struct{} { return l.watch.failed }

// Err returns a *Fault if any gate that has run so far has failed. The link must be open.
func (l *Link) Err() error {
	if l.host.status.Failed.Load() == 0 {
		return nil
	}
	<-l.watch.failed
	return l.watch.fault
}
