package nccl

import "runtime"

// A thread is a system thread that serves one communicator.
//
// Before 2.27, work that goes on after its call has returned lives in
// thread-local variables of the caller. Another communicator's call on that
// thread overwrites them, the thread's end frees them, and before 2.19 only an
// abort on that thread stops the work. Goroutines share and change threads.
//
// The nil thread is the caller's own.
type thread struct {
	calls   chan func() error
	results chan error
}

func startThread() *thread {
	t := &thread{calls: make(chan func() error), results: make(chan error)}
	go func() {
		defer close(t.results)
		// Never unlocked, so that the thread ends too, with what NCCL left in it.
		runtime.LockOSThread()
		for f := range t.calls {
			t.results <- f()
		}
	}()
	return t
}

// run takes one call at a time.
func (t *thread) run(f func() error) error {
	if t == nil {
		return f()
	}
	t.calls <- f
	return <-t.results
}

func (t *thread) stop() {
	if t != nil {
		close(t.calls)
		<-t.results
	}
}
