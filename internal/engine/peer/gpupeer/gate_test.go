package gpupeer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/gpucodec"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

const benchBytes = 1 << 16

// bench is rank 5 of 72 on a loopback link, with zeroed memory.
type bench struct {
	*Link
	memory uintptr
}

// onEachDriver gives a test a way to make benches, on the stand-in and on any GPU.
func onEachDriver(t *testing.T, test func(t *testing.T, fresh func() bench)) {
	for _, name := range []string{"stand-in cuda", "stand-in hip", "hardware cuda", "hardware hip"} {
		t.Run(name, func(t *testing.T) {
			where, platform, _ := strings.Cut(name, " ")
			if where == "stand-in" {
				drivertest.Use(t)
			}
			d, err := gpucodec.Open(platform, 0)
			if errors.Is(err, driver.ErrUnavailable) {
				t.Skipf("not run on hardware: %v", err)
			}
			check(err)
			t.Cleanup(func() { check(d.Close()) })
			test(t, func() bench {
				b := bench{must(Loopback(d, 5, 72)), must(d.Context().Alloc(benchBytes))}
				b.write(b.memory, make([]byte, benchBytes))
				t.Cleanup(func() { check(errors.Join(b.Close(), d.Context().Free(b.memory))) })
				return b
			})
		})
	}
}

func (b bench) write(address uintptr, data []byte) {
	check(cmp.Or(b.context.Upload(b.stream, address, data), b.context.Synchronize(b.stream)))
}

func (b bench) read() []byte {
	data := make([]byte, benchBytes)
	check(cmp.Or(b.context.Download(b.stream, data, b.memory), b.context.Synchronize(b.stream)))
	return data
}

// begin starts a call whose destination is bytes 6 to 2008 of the memory.
func (b bench) begin() *Medium {
	dst := kernels.Buffer{Addr: b.memory + 6, Len: 1001, DType: compress.BFloat16}
	return b.Begin(Params{Stream: b.stream, Memory: &kernels.Memory{Dst: dst}, Timeout: 50 * time.Millisecond})
}

func (b bench) expectFailure(t *testing.T, text string, spoilt plan.Span) {
	t.Helper()
	want := make([]byte, benchBytes)
	copy(want[spoilt.At:], bytes.Repeat([]byte{0xFF}, spoilt.Bytes))
	if !bytes.Equal(b.read(), want) {
		t.Errorf("%s: the bytes of %v are not the only ones spoilt", text, spoilt)
	}
	if err := b.Err(); !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

func TestGateDistrustsPeers(t *testing.T) {
	from71 := []peer.Mail{{Peer: 71, Member: 71, Slot: 3, Bytes: 100}}
	await := func(c *Medium) error { return c.Await(from71, false) }
	onEachDriver(t, func(t *testing.T, fresh func() bench) {
		for text, c := range map[string]struct {
			box gpukernel.Mailbox
			act func(*Medium) error
		}{
			"timeout: rank 71: it did not write its data to the GPU of rank 5 within 50ms": {gpukernel.Mailbox{}, await},
			"corrupt: rank 71: it wrote rank 5 a wrong step number: 2, not 1":              {gpukernel.Mailbox{Posted: [4]uint64{3: 100<<32 | 2}}, await},
			"than that expects: 4294967295, not 100":                                       {gpukernel.Mailbox{Posted: [4]uint64{3: 0xFFFFFFFF<<32 | 1}}, await},
			"a wrong step number: 9, not 0":                                                {gpukernel.Mailbox{Released: [4]uint32{3: 9}}, func(c *Medium) error { return c.Acquire(from71) }},
			"timeout: rank 71: it did not take":                                            {gpukernel.Mailbox{}, func(c *Medium) error { return cmp.Or(c.Post(from71, false), c.Acquire(from71)) }},
			"aborted: rank 71: it gave up":                                                 {gpukernel.Mailbox{Notice: 0xFFFFFFFF}, await},
		} {
			// Rank 71 says what the case has, and hears nothing.
			b := fresh()
			b.loopback = false
			b.write(b.control()+unsafe.Offsetof(b.host.control.RemoteMailboxes)+71*8, bytesOf(new(uint64(b.control())+100*mailboxBytes)))
			b.write(b.control()+71*uintptr(mailboxBytes), bytesOf(&c.box))
			call := b.begin()
			check(cmp.Or(c.act(call), call.end()))
			b.expectFailure(t, text, plan.Span{At: 6, Bytes: 2002})
		}
	})
}

func TestGateChecksBalancesAndOrder(t *testing.T) {
	onEachDriver(t, func(t *testing.T, fresh func() bench) {
		b := fresh()
		b.loopback = false
		c := b.begin()
		c.gate.Balance = 1 << 61 // 72 times that is zero, and 72 times the next is not
		check(cmp.Or(c.Enqueue(b.Greeting(), nil, 0), b.context.Synchronize(b.stream), b.Err()))
		c = b.begin()
		c.gate.Balance = 1 << 60
		check(cmp.Or(c.Enqueue(b.Greeting(), nil, 0)))
		b.expectFailure(t, "two ranks disagree on the shape of a split", plan.Span{At: 6, Bytes: 2002})

		b = fresh()
		c = b.begin()
		check(cmp.Or(c.Acquire(b.toAll(0, 0)), c.flush(), b.begin().end()))
		b.expectFailure(t, "two of its calls ran on the GPU at once", plan.Span{At: 6, Bytes: 2002})
	})
}

func TestAFatalFailureHoldsTheStream(t *testing.T) {
	onEachDriver(t, func(t *testing.T, fresh func() bench) {
		// Rank 70 has given up, and says that it waited for rank 71.
		b := fresh()
		b.loopback = false
		faults, ended := make(chan *Fault, 1), make(chan error, 1)
		call := b.begin()
		call = b.Begin(Params{Stream: b.stream, Memory: call.Memory, Timeout: call.Timeout, Fatal: func(f *Fault) { faults <- f }})
		b.write(b.control()+70*uintptr(mailboxBytes), bytesOf(&gpukernel.Mailbox{Notice: uint32(gpukernel.Unsent)<<8 | 71}))
		for member := range 72 { // This rank's notices must not come back to it.
			b.write(b.control()+unsafe.Offsetof(b.host.control.RemoteMailboxes)+uintptr(member)*8, bytesOf(new(uint64(b.control())+100*mailboxBytes)))
		}
		go func() { ended <- cmp.Or(call.end(), b.context.Synchronize(b.stream)) }()
		select {
		case err := <-ended:
			t.Fatalf("the stream went on, with %v", err)
		case f := <-faults:
			if want := "timeout: rank 71: it did not write its data to the GPU of rank 70"; f.Error() != want {
				t.Errorf("got %q, want %q", f, want)
			}
		}
		select {
		case <-ended:
			t.Fatal("the stream went on after the report")
		case <-time.After(100 * time.Millisecond):
		}
		b.Stop()
		check(<-ended)
		b.expectFailure(t, "rank 71", plan.Span{At: 6, Bytes: 2002})
	})
}

func TestStepsWrapAround(t *testing.T) {
	onEachDriver(t, func(t *testing.T, fresh func() bench) {
		b, control := fresh(), new(gpukernel.Control)
		control.RemoteMailboxes = b.host.control.RemoteMailboxes
		for member := range control.Mailboxes {
			const late = 1<<32 - 2
			box := &control.Mailboxes[member]
			box.Posted[0], box.Released[0], control.Sent[member][0], control.Received[member][0] = late, late, late, late
		}
		b.write(b.control(), bytesOf(control))
		for range 4 {
			c := b.begin()
			check(cmp.Or(c.Enqueue(b.Greeting(), nil, 0), b.context.Synchronize(b.stream), b.Err()))
		}
		check(b.context.Download(b.stream, bytesOf(control), b.control()))
		if check(b.context.Synchronize(b.stream)); control.Mailboxes[0].Released[0] != 2 {
			t.Errorf("the step is %d, want 2", control.Mailboxes[0].Released[0])
		}
	})
}

type idle struct{ peer.Outer }

func (idle) Start(*plan.Round) error { return nil }

func TestOtherDomainsGetNaN(t *testing.T) {
	onEachDriver(t, func(t *testing.T, fresh func() bench) {
		b := fresh()
		b.ranks = 144
		round := &plan.Round{Send: []plan.Message{{Span: plan.Span{At: 40, Bytes: 9}}, {Span: plan.Span{At: 35, Bytes: 5}}}}
		c := b.begin()
		check(gatedOuter{c, idle{}, b.memory + 1000}.Start(round))
		check(b.context.Synchronize(b.stream))
		b.Stop()
		check(gatedOuter{c, idle{}, b.memory}.Start(round))
		b.expectFailure(t, "aborted: rank 5", plan.Span{At: 35, Bytes: 14})
	})
	for module := range gpukernel.ModuleCount {
		for _, name := range module.Samples() {
			codec, values := compress.MustParse(name), make([]float32, 1001)
			check(codec.Decode(values, bytes.Repeat([]byte{0xFF}, codec.Size(1, len(values)))))
			if slices.ContainsFunc(values, func(v float32) bool { return v == v }) {
				t.Errorf("%s decodes all ones to a number", name)
			}
		}
	}
}

func TestCopiesAtAnyAlignment(t *testing.T) {
	onEachDriver(t, func(t *testing.T, fresh func() bench) {
		b, rng := fresh(), rand.New(rand.NewPCG(1, 1))
		for range 40 {
			want := make([]byte, benchBytes)
			fillProbe(want, rng.IntN(256), 0, 0)
			b.write(b.memory, want)
			var copies []peer.Copy
			for i := range 3 {
				from, to, bytes := rng.IntN(32), (i+1)*benchBytes/4+rng.IntN(32), 1+rng.IntN(16000)>>rng.IntN(14)
				copies = append(copies, peer.Copy{To: b.memory + uintptr(to), From: b.memory + uintptr(from), Bytes: bytes})
				copy(want[to:], want[from:][:bytes])
			}
			if check(b.begin().Copy(copies)); !bytes.Equal(b.read(), want) {
				t.Fatalf("wrong bytes after %v from %#x", copies, b.memory)
			}
		}
	})
}

func TestBlameFollowsTheWaits(t *testing.T) {
	notice := func(cause gpukernel.Cause, of uint32) uint32 { return uint32(cause)<<8 | of }
	// Member 0 waits for 1, which waits for 3, which waits for 2.
	findings := []gpukernel.Finding{1: {Cause: gpukernel.Unsent}, 3: {}}
	notices := []uint32{1: notice(gpukernel.Unread, 3), 3: notice(gpukernel.Unsent, 2)}
	for _, notices[2] = range []uint32{0, notice(gpukernel.GaveUp, 3)} { // It is silent, or has come too late.
		if f := blame([]int{8, 9, 10, 11}, 0, findings, notices, 0); f.Rank != 10 || f.Kind != "timeout" {
			t.Errorf("got %v, want rank 10", f)
		}
	}
}

func TestParametersMatchTheImages(t *testing.T) {
	ptx := string(must(gpukernel.Peer.Image("sm_80")))
	for name, size := range map[string]uintptr{gpukernel.GateKernel: unsafe.Sizeof(gpukernel.Gate{}), gpukernel.CopyKernel: unsafe.Sizeof(gpukernel.Copies{})} {
		if want := fmt.Sprintf("%s_param_0[%d]", name, size); !strings.Contains(ptx, want) || size > 4096 {
			t.Errorf("the PTX has no %s", want)
		}
	}
}
