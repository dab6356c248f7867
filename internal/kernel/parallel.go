package kernel

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/mxcomm/mxcomm/internal/format"
)

const (
	// valuesPerCore is the least work that repays waking a core. It leaves the
	// chunks of an exchange, which has goroutines of its own, on one core each.
	valuesPerCore = 1 << 19

	// spanValues is how much a core takes at a time, and a multiple of every group.
	spanValues = 1 << 17

	// maxHelpers is more than it takes to reach the memory's limit.
	maxHelpers = 31
)

// spans cuts a list of pieces into parts of bounded size.
type spans struct {
	spec     format.Spec
	pieces   []format.Piece
	row, col int // In pieces[0].
	at       int
}

func (s *spans) next() (p format.Piece, at int, ok bool) {
	for len(s.pieces) > 0 && (s.pieces[0].Empty() || s.row == s.pieces[0].Rows) {
		s.pieces, s.row = s.pieces[1:], 0
	}
	if len(s.pieces) == 0 {
		return p, 0, false
	}
	p, at = s.pieces[0], s.at
	p.Offset += s.row*p.Stride + s.col
	if rest := p.Cols - s.col; rest > spanValues && s.spec.Group() != 0 {
		p.Rows, p.Cols = 1, spanValues
		s.col += spanValues
	} else {
		p.Rows, p.Cols = min(p.Rows-s.row, max(spanValues/p.Cols, 1)), rest
		s.row, s.col = s.row+p.Rows, 0
	}
	s.at += s.spec.Size(p.Rows, p.Cols)
	return p, at, true
}

// team is a call that several goroutines share.
type team struct {
	kernel  kernel
	call    Call
	pieces  []format.Piece // A copy, so that the caller's list can stay on its stack.
	helpers sync.WaitGroup

	mu       sync.Mutex
	spans    spans
	panicked any
}

var (
	teams freeList[team]

	// helping counts the helpers of all calls, which share the cores.
	helping atomic.Int32

	// invitations passes teams to helpers, since a go statement with an argument allocates.
	invitations = make(chan *team, maxHelpers)
)

func (k kernel) run(c *Call, pieces []format.Piece) {
	values := 0
	for _, p := range pieces {
		values += p.Rows * p.Cols * c.Terms
	}
	helpers := hire(values/valuesPerCore - 1)
	if helpers == 0 {
		s := spans{spec: c.Spec, pieces: pieces}
		k.work(c, s.next)
		return
	}
	t := teams.get()
	t.kernel, t.call, t.pieces = k, *c, append(t.pieces[:0], pieces...)
	t.spans = spans{spec: c.Spec, pieces: t.pieces}
	t.helpers.Add(helpers)
	for range helpers {
		invitations <- t
		go help()
	}
	t.work()
	t.helpers.Wait()
	if t.panicked != nil {
		panic(t.panicked)
	}
	t.call = Call{}
	teams.put(t)
}

// hire reserves up to n helpers.
func hire(n int) (hired int) {
	if n <= 0 {
		return 0
	}
	limit := int32(min(runtime.GOMAXPROCS(0)-1, maxHelpers))
	for ; hired < n; hired++ {
		if helping.Add(1) > limit {
			helping.Add(-1)
			break
		}
	}
	return hired
}

func help() {
	t := <-invitations
	t.work()
	helping.Add(-1)
	t.helpers.Done()
}

// work keeps a panic for the caller, who can recover it once nobody is writing.
func (t *team) work() {
	defer func() {
		if r := recover(); r != nil {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.panicked = r
		}
	}()
	t.kernel.work(&t.call, func() (format.Piece, int, bool) {
		t.mu.Lock()
		defer t.mu.Unlock()
		return t.spans.next()
	})
}
