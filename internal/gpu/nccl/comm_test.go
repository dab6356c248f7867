package nccl_test

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl"
	"github.com/mxcomm/mxcomm/internal/gpu/nccl/nccltest"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// elsewhere calls f on a thread that is not the test's, and that then ends.
func elsewhere(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- f()
	}()
	return <-result
}

// eachRelease joins two ranks from one thread, under each set of NCCL's rules.
// Each rank's spans exchange a byte with the other. The test frees both.
func eachRelease(t *testing.T, test func(t *testing.T, comms [2]*nccl.Comm, send, recv [2][]nccl.Span)) {
	nccltest.Use(t)
	for _, release := range []string{"21805", "22606", "22703"} {
		t.Run(release, func(t *testing.T) {
			t.Setenv("MXCOMM_TEST_NCCL_RELEASE", release)
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			goroutines := runtime.NumGoroutine()
			library, err := nccl.Load(driver.CUDA)
			check(t, err)
			context, err := driver.Open(driver.CUDA, 0)
			check(t, err)
			id, err1 := library.NewID()
			memory, err2 := context.Alloc(4)
			check(t, err1, err2)
			var comms [2]*nccl.Comm
			var send, recv [2][]nccl.Span
			for rank := range comms {
				comms[rank], err = library.Join(context, id, rank, 2)
				check(t, err)
				send[rank], recv[rank] = make([]nccl.Span, 2), make([]nccl.Span, 2)
				send[rank][1-rank] = nccl.Span{Addr: memory + uintptr(rank), Bytes: 1}
				recv[rank][1-rank] = nccl.Span{Addr: memory + 2 + uintptr(rank), Bytes: 1}
			}
			test(t, comms, send, recv)
			check(t, context.Free(memory), context.Close())
			for end := time.Now().Add(5 * time.Second); runtime.NumGoroutine() > goroutines; time.Sleep(time.Millisecond) {
				if time.Now().After(end) {
					t.Fatal("a freed communicator keeps its goroutine")
				}
			}
		})
	}
}

func TestAnyThreadMayCall(t *testing.T) {
	eachRelease(t, func(t *testing.T, comms [2]*nccl.Comm, send, recv [2][]nccl.Span) {
		check(t, comms[0].Exchange(0, send[0], recv[0]), elsewhere(func() error { return comms[1].Exchange(0, send[1], recv[1]) }))
		for rank, c := range comms {
			if idle, err := c.Idle(); !idle || err != nil {
				t.Errorf("rank %d is idle: %v, %v", rank, idle, err)
			}
			check(t, elsewhere(c.Finalize), elsewhere(c.Destroy))
		}
	})
}

func TestAbortInterruptsAWait(t *testing.T) {
	eachRelease(t, func(t *testing.T, comms [2]*nccl.Comm, send, recv [2][]nccl.Span) {
		check(t, comms[0].Exchange(0, send[0], recv[0]))
		waited := make(chan error)
		go func() {
			for {
				if idle, err := comms[0].Idle(); idle || err != nil {
					waited <- err
					return
				}
			}
		}()
		check(t, elsewhere(comms[0].Abort))
		if err := <-waited; err == nil || comms[0].Exchange(0, send[0], recv[0]) == nil {
			t.Error("an aborted communicator reports success")
		}
		check(t, comms[0].Abort(), comms[1].Abort())
	})
}
