package plan_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/mxcomm/mxcomm/internal/engine/peer"
	"github.com/mxcomm/mxcomm/internal/engine/plan"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// board is the state of every cell and outer link of a group.
type board struct {
	mu      sync.Mutex
	changed sync.Cond
	cells   map[[3]int]int      // the length of what is posted, by sender, receiver and slot
	outer   map[[2]int][][]byte // by sender and receiver
	// The group is deadlocked if all its running ranks have found nothing to do since the last change.
	running, idle int
}

// when runs change once ready holds.
func (b *board) when(ready func() bool, change func()) error {
	runtime.Gosched()
	b.mu.Lock()
	defer b.mu.Unlock()
	for !ready() {
		if b.idle++; b.idle >= b.running {
			return fmt.Errorf("%d ranks are deadlocked", b.running)
		}
		b.changed.Wait()
	}
	change()
	b.idle = 0
	b.changed.Broadcast()
	return nil
}

func always() bool { return true }

// medium blocks in every action, and scribbles over a cell as soon as it is released.
type medium struct {
	*board
	*tensors
	t                 *testing.T
	rank              int
	geometry          peer.Geometry
	window, workspace []byte
}

func (m *medium) posted(from, to, slot int) bool {
	_, is := m.cells[[3]int{from, to, slot}]
	return is
}

func (m *medium) Acquire(mail []peer.Mail) error {
	return m.when(func() bool {
		return !slices.ContainsFunc(mail, func(x peer.Mail) bool { return m.posted(m.rank, x.Peer, x.Slot) })
	}, func() {})
}

func (m *medium) Post(mail []peer.Mail, first bool) error {
	return m.when(always, func() {
		for _, x := range mail {
			if m.posted(m.rank, x.Peer, x.Slot) || x.Bytes > m.geometry.Cell || first && (x.Slot != 0 || len(mail) != m.geometry.Members-1) {
				m.t.Errorf("rank %d posts %+v", m.rank, x)
			}
			m.cells[[3]int{m.rank, x.Peer, x.Slot}] = x.Bytes
		}
	})
}

func (m *medium) Await(mail []peer.Mail, _ bool) error {
	return m.when(func() bool {
		return !slices.ContainsFunc(mail, func(x peer.Mail) bool { return !m.posted(x.Peer, m.rank, x.Slot) })
	}, func() {
		for _, x := range mail {
			if bytes := m.cells[[3]int{x.Peer, m.rank, x.Slot}]; bytes != x.Bytes {
				m.t.Errorf("rank %d awaits %+v, and gets %d bytes", m.rank, x, bytes)
			}
		}
	})
}

func (m *medium) Release(mail []peer.Mail) error {
	return m.when(always, func() {
		for _, x := range mail {
			if g := m.geometry; m.posted(x.Peer, m.rank, x.Slot) {
				scribble(m.window[(x.Slot*g.Members+x.Member)*g.Cell:][:g.Cell])
			} else {
				m.t.Errorf("rank %d releases %+v, which is not posted", m.rank, x)
			}
			delete(m.cells, [3]int{x.Peer, m.rank, x.Slot})
		}
	})
}

func (m *medium) Copy(copies []peer.Copy) error {
	for _, c := range copies {
		copy(raw.At(c.To, c.Bytes), raw.At(c.From, c.Bytes))
	}
	return nil
}

func (m *medium) Run(op *plan.Op) error { return m.run(op, nil) }

type outerLink struct{ *medium }

func (o outerLink) Start(r *plan.Round) error {
	return o.when(always, func() {
		for _, m := range r.Send {
			pair := [2]int{o.rank, m.Peer}
			o.outer[pair] = append(o.outer[pair], slices.Clone(bytesAt(o.workspace, m.Span)))
		}
	})
}

func (o outerLink) Await(r *plan.Round) error {
	return o.when(func() bool {
		return !slices.ContainsFunc(r.Recv, func(m plan.Message) bool { return len(o.outer[[2]int{m.Peer, o.rank}]) == 0 })
	}, func() {
		for _, m := range r.Recv {
			pair := [2]int{m.Peer, o.rank}
			copy(bytesAt(o.workspace, m.Span), o.outer[pair][0])
			o.outer[pair] = o.outer[pair][1:]
		}
	})
}

var draws = rand.New(rand.NewPCG(17, 0))

// inPeerMemory is simulate with the ranks spread at random over hosts, on each of which they share memory.
func inPeerMemory(t *testing.T, on *machine, c plan.Params, f call) [][]float32 {
	t.Helper()
	c.Link.Collectives, c.Link.Inner, c.Link.Apart = false, false, true
	b := &board{cells: map[[3]int]int{}, outer: map[[2]int][][]byte{}, running: c.Ranks}
	b.changed.L = &b.mu
	hosts, asDomains, cell := map[int][]int{}, draws.IntN(2) == 0, pick(draws, 256, 1024, 1<<14)
	for rank, count := 0, pick(draws, 1, 2, 3); rank < c.Ranks; rank++ {
		host := draws.IntN(count)
		if asDomains {
			host = c.Domains.Of(rank)
		}
		hosts[host] = append(hosts[host], rank)
	}
	results := make([][]float32, c.Ranks)
	var wg sync.WaitGroup
	for _, members := range hosts {
		g := peer.Geometry{Members: len(members), Cell: cell, Lag: c.Link.Lag}
		var windows []uintptr
		for range members {
			windows = append(windows, raw.Address(on.allocate(t, g.Window())))
		}
		for member, rank := range members {
			c.Rank = rank
			p, src := f(c)
			m := &medium{board: b, tensors: on.newTensors(t, c, p, src), t: t, rank: rank, geometry: g, window: raw.At(windows[member], g.Window()), workspace: on.allocate(t, p.Workspace)}
			at := raw.Address(m.workspace)
			script := peer.NewLink(rank, members, windows, g).Bind(p, peer.Workspace{Out: at, In: at, InPlace: draws.IntN(4) > 0})
			wg.Go(func() {
				if err := script.Run(m, outerLink{m}); err != nil {
					t.Errorf("rank %d: %v", rank, err)
				}
				results[rank] = m.result(t, c, p)
				_ = b.when(always, func() { b.running-- })
			})
		}
	}
	if wg.Wait(); len(b.cells) > 0 {
		t.Errorf("cells are still posted after the call: %v", b.cells)
	}
	return results
}
