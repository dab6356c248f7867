package kernel

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

const (
	// valuesPerCore is the least work that repays waking a core. It leaves the
	// chunks of an exchange, which has goroutines of its own, on one core each.
	valuesPerCore = 1 << 19

	// maxHelpers is more than it takes to reach the memory's limit.
	maxHelpers = 31
)

// team is a call that several goroutines share.
type team struct {
	kernel  kernel
	call    Job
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

	// threads is what SetThreads was given.
	threads atomic.Int64

	// invitations passes teams to helpers, since a go statement with an argument allocates.
	invitations = make(chan *team, maxHelpers)
)

func (k kernel) run(c *Job, pieces []format.Piece) {
	values := 0
	for _, p := range pieces {
		values += p.Rows * p.Cols * max(c.Terms, c.Sum.Terms)
	}
	helpers := hire(values/valuesPerCore - 1)
	if helpers == 0 {
		k.work(c, pieces, nil)
		return
	}
	t := teams.get()
	t.kernel, t.call, t.pieces = k, *c, append(t.pieces[:0], pieces...)
	t.spans = spans{spec: c.Spec, summed: c.Sum.Spec, pieces: t.pieces}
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
	t.call = Job{}
	teams.put(t)
}

// SetThreads caps the goroutines that one call works on, for the whole process.
// At 0, which is the default, only GOMAXPROCS does.
func SetThreads(n int) { threads.Store(int64(n)) }

// hire reserves up to n helpers.
func hire(n int) (hired int) {
	if most := int(threads.Load()); most > 0 {
		n = min(n, most-1)
	}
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
	t.kernel.work(&t.call, nil, t)
}

func (t *team) next() (span, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.spans.next()
}
