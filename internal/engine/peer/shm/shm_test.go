//go:build linux

package shm

import (
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/engine/kernels"
	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// connect runs Connect for two ranks. Alter may change what the second is told.
func connect(t *testing.T, choice peer.Choice, alter func(string) string) (links [2]*Link, errs [2]error) {
	mail := [2]chan []byte{make(chan []byte, 3), make(chan []byte, 3)}
	var wg sync.WaitGroup
	for rank := range links {
		wg.Go(func() {
			links[rank], errs[rank] = Connect(Config{Rank: rank, Choice: choice, Warn: func(error) {}, Share: func(data []byte) ([][]byte, error) {
				all := [][]byte{data, data}
				mail[1-rank] <- data
				if all[1-rank] = <-mail[rank]; rank == 1 && alter != nil {
					all[0] = []byte(alter(string(all[0])))
				}
				return all, nil
			}})
			t.Cleanup(func() { links[rank].Close() })
		})
	}
	wg.Wait()
	return links, errs
}

type trusting struct{ Watch }

func (trusting) Header(int) Header       { return Header{} }
func (trusting) Check(int, Header) error { return nil }
func (trusting) Agreed() error           { return nil }

// exchange makes rank 0's part in a small all-to-all, in which it expects 32 bytes.
func exchange(l *Link) error {
	c, err := l.Begin(trusting{Watch{l, time.Millisecond}})
	if err != nil {
		return err
	}
	defer c.End()
	p := plan.Exchange(plan.Params{Ranks: 2, Link: l.Geometry.Link(), Policy: plan.Fixed(format.Spec{}), Factor: 1}, plan.Runs([]int{8, 8}), plan.Runs([]int{8, 8}))
	workspace, err := c.Workspace(p.Workspace)
	if err != nil {
		return err
	}
	c.Memory = &kernels.Memory{Dst: kernels.Float32s(make([]float32, 16)), Src: kernels.Float32s(make([]float32, 16))}
	c.Description(1)
	return c.Bind(p, peer.Workspace{Out: raw.Address(workspace), In: raw.Address(workspace), InPlace: true}).Run(c, nil)
}

func TestAPeersWordIsOnlyCompared(t *testing.T) {
	for want, c := range map[string]struct{ posted, bytes, released uint32 }{
		"":                                  {1, 32, 0},
		"has 4294967295 bytes, expected 32": {1, 1<<32 - 1, 0},
		"has 31 bytes, expected 32":         {1, 31, 0},
		"at step 2 of a slot, expected 1":   {2, 32, 0},
		"at step 7 of a slot, expected 0":   {1, 32, 7},
	} {
		links, _ := connect(t, peer.Auto, nil)
		in := &links[1].mailbox(1, 0).slots[0]
		in.bytes.Store(c.bytes)
		in.posted.Store(c.posted)
		links[1].mailbox(0, 1).released[0].Store(c.released)
		err := exchange(links[0])
		if corrupt, is := errors.AsType[*CorruptError](err); want == "" && err != nil || want != "" && (!is || corrupt.Peer != 1 || !strings.Contains(err.Error(), want)) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// Whatever a peer leaves in the signals, a call ends, and touches only its own cells.
func FuzzSignals(f *testing.F) {
	f.Add([]byte{1, 0, 0, 0, 32}, []byte{})
	f.Add([]byte("\xff\xff\xff\xff\xff\xff\xff\xff"), []byte("\x01\x00\x00\x80\xff\xff\xff\xff\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, mailbox, memberState []byte) {
		links, _ := connect(t, peer.Auto, nil)
		copy(raw.At(uintptr(unsafe.Pointer(links[1].mailbox(1, 0))), int(unsafe.Sizeof(links[1].mailboxes[0]))), mailbox)
		copy(raw.At(uintptr(unsafe.Pointer(&links[1].states[1])), 64), memberState)
		if err := exchange(links[0]); err == nil && !strings.HasPrefix(string(mailbox)+"\x00\x00\x00", "\x01\x00\x00\x00\x20\x00\x00\x00") {
			t.Errorf("%x passed for mail", mailbox)
		}
	})
}

func TestCountsWrapAround(t *testing.T) {
	links, _ := connect(t, peer.Auto, nil)
	var wg sync.WaitGroup
	for rank, l := range links {
		const last = 1<<32 - 3
		l.pairs[1-rank].sent[0], l.pairs[1-rank].taken[0] = last, last
		l.mailbox(rank, 1-rank).slots[0].posted.Store(last)
		l.mailbox(rank, 1-rank).released[0].Store(last)
	}
	for _, l := range links {
		wg.Go(func() {
			c, _ := l.Begin(trusting{Watch{l, time.Minute}})
			defer c.End()
			for range 6 {
				if err := c.ExchangeHeaders(); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
}

func TestOnlyTheGroupsFileIsOpened(t *testing.T) {
	other := func(info string) string { return strings.Replace(info, "mxcomm-", "another-", 1) }
	before, _ := os.ReadDir("/proc/self/fd")
	if links, errs := connect(t, peer.Auto, other); links != [2]*Link{} || errs != [2]error{} {
		t.Errorf("got %v and %v, want the network", links, errs)
	}
	_, errs := connect(t, peer.Always, other)
	for rank, err := range errs {
		if err == nil || !strings.Contains(err.Error(), "is not the group's memory") {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
	if after, _ := os.ReadDir("/proc/self/fd"); len(after) > len(before) {
		t.Errorf("%d files are open, after %d", len(after), len(before))
	}
}

func TestWindowsAreCapped(t *testing.T) {
	for _, members := range []int{2, 8, 72, 4096} {
		for g, most := range map[peer.Geometry]int{geometry(members, 0, 1): 6 << 20, geometry(members, 0, 64): 24 << 20, geometry(members, 2, 1): 24 << 20} {
			if g.Window() > most || g.Cell < 256 || g.Slots() > maxSlots {
				t.Errorf("%+v", g)
			}
		}
	}
}

// The kernels give a thread 2^19 values or more, and mx4:8 takes 5 bits for one.
func TestARoundHasWorkForEveryThread(t *testing.T) {
	for _, threads := range []int{2, 4, 8} {
		if g := geometry(2, 0, threads); g.Link().RoundBytes*8/5 < threads<<19 {
			t.Errorf("%d threads get %+v", threads, g)
		}
	}
}
