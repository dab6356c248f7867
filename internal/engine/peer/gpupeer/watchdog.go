package gpupeer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

const (
	// watchInterval is how often the watchdog looks at the gates.
	watchInterval = 10 * time.Millisecond
	// noticeTime is how long the live members get, after a failure, to say whom they waited for.
	noticeTime = 250 * time.Millisecond
)

// watchdog makes a gate fail that has waited longer than its timeout. It learns of
// that gate from host memory, so it sees a graph's replays too. It also ends the wait
// through host memory, because a full stream can block any call of the driver.
type watchdog struct {
	*Link
	cancel context.CancelFunc
	done   sync.WaitGroup

	// expired is the timeout that ran out, if any.
	expired atomic.Int64
	// fatal is the calls' Params.Fatal, once one has given it.
	fatal atomic.Value
	// failed is closed when fault is set.
	failed chan struct{}
	fault  *Fault
	// diagnosis runs diagnose, unless endDiagnoses comes first.
	diagnosis sync.Once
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
	for last, diagnosing := time.Now(), false; ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		// Time for which this process was paused does not count against its peers.
		waited, last = waited+min(time.Since(last), 10*watchInterval), time.Now()
		if now := status.Waiting.Load(); now != gate {
			gate, waited = now, 0
		} else if timeout := time.Duration(gate>>32) * time.Millisecond; gate != 0 && waited >= timeout {
			w.expired.Store(int64(timeout))
			status.Stop.Store(1)
		}
		failed := status.Failed.Load() != 0
		if w.wake != nil && (failed || status.Stop.Load() != 0) {
			w.wake.set(true) // This repeats, because a gate that has not failed yet clears its flags.
		}
		if failed && !diagnosing {
			diagnosing = true
			w.done.Go(func() { w.diagnosis.Do(w.diagnose) })
		}
	}
}

// diagnose finds the rank at fault. If a failed gate holds its stream, it then calls Params.Fatal.
func (w *watchdog) diagnose() {
	defer close(w.failed)
	time.Sleep(noticeTime)
	status, notices := &w.host.status, make([]uint32, len(w.members))
	held := status.Held.Load() != 0 && status.Resume.Load() == 0
	if held {
		for member := range notices {
			notices[member] = status.Notices[member].Load()
		}
	} else {
		status.Resume.Store(1) // Err reports this failure, so no later gate may hold its stream.
		if w.downloadMailboxes() {
			for member := range notices {
				notices[member] = w.host.control.Mailboxes[member].Notice
			}
		}
	}
	w.fault = blame(w.members, w.own, status.Findings[:len(w.members)], notices, time.Duration(w.expired.Load()))
	if held {
		w.fatal.Load().(func(*Fault))(w.fault)
	}
}

// downloadMailboxes gives up soon, because another group's work may hold the GPU's queue.
func (w *watchdog) downloadMailboxes() (done bool) {
	err := w.context.BesideCapture(func() error {
		err := w.context.Download(w.stream, bytesOf(&w.host.control.Mailboxes), w.control())
		for end := time.Now().Add(4 * noticeTime); err == nil && !done && time.Now().Before(end); time.Sleep(time.Millisecond) {
			done, err = w.context.QueryStream(w.stream)
		}
		return err
	})
	return done && err == nil
}

// endDiagnoses waits for a diagnosis that is running and prevents a later one, since they read the window.
func (w *watchdog) endDiagnoses() {
	w.diagnosis.Do(func() {})
}

func (w *watchdog) stop() {
	w.cancel()
	w.done.Wait()
}

// Stop makes any gate that waits fail, now or later. The caller knows of the failure,
// so the stream goes on even under Params.Fatal.
func (l *Link) Stop() {
	l.host.status.Resume.Store(1)
	l.host.status.Stop.Store(1)
}

// HangUp is Stop, and sends the peers a failure notice even if no gate waits.
func (l *Link) HangUp() error {
	l.Stop()
	m := l.Begin(Params{Stream: l.stream})
	m.gate.Flags = gpukernel.ChecksStop
	return l.context.BesideCapture(func() error { return m.launch(&m.gate) })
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
