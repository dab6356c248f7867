package kernel

import (
	"runtime"
	"sync"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// stage holds a tile as float32, with room for routines that round their work
// up: the most is the scales routine's, a vector for each lane.
type stage [maxTileValues + maxLanes*maxLanes]float32

// worker is the state of one goroutine in a call. It is large enough for Go
// to start it on a page, and the sizes of its buffers keep them on cache lines.
type worker struct {
	stage, spare, term stage
	seeds              [tileValues]uint32
	scales, inverses   [tileValues / minLanes]float32
	lanePeaks          [maxLanes]uint32
	notes              rotatedNotes
	scratch            [2 * maxTileValues]byte // Encoded bytes that a routine would overrun in Data.

	Job
	simd *simd
	mode mode // For the call's destination.
	end  int  // Of the current piece in Data.
	layout
	zeroFilled bool         // Whether stage is zero past the columns of each row.
	seeded     format.Piece // The staged rows that seeds is made for.
	args       args
}

var workers freeList[worker]

// work runs a worker on the pieces, or on its share of a team's.
func (k kernel) work(c *Job, pieces []format.Piece, t *team) {
	// A host program may have left the thread flushing subnormals to zero, or
	// rounding another way. Go does not switch that state with the goroutine.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if control := getControl(); control&controlMask != defaultControl {
		setControl(defaultControl)
		defer setControl(control)
	}

	w := workers.get()
	w.Job, w.simd = *c, k.simd
	if t != nil {
		pieces = t.pieces
	}
	switch {
	case c.Add:
		w.mode = added
	case k.simd != nil && k.simd.streams && c.written(pieces) >= streamBytes && c.Residual == nil:
		w.mode = streamed
		defer fence()
	default:
		w.mode = cached
	}
	own := spans{spec: c.Spec, summed: c.Sum.Spec, pieces: pieces}
	next := func() (span, bool) {
		if t != nil {
			return t.next()
		}
		return own.next()
	}
	for s, ok := next(); ok; s, ok = next() {
		s.each(c, w.piece)
	}
	w.Job = Job{}
	workers.put(w)
}

func (w *worker) piece(p part) {
	w.part = p
	if w.simd == nil {
		w.reference(p.Piece, p.at)
		return
	}
	w.tellRaceDetector(p.Piece, p.at)
	w.tuned(p.Piece, p.at)
}

// freeList recycles values. Unlike sync.Pool it never drops one, so that calls
// allocate only when more of them run at once than ever before.
type freeList[T any] struct {
	mu   sync.Mutex
	free []*T
}

func (l *freeList[T]) get() *T {
	l.mu.Lock()
	defer l.mu.Unlock()
	n := len(l.free)
	if n == 0 {
		return new(T)
	}
	v := l.free[n-1]
	l.free = l.free[:n-1]
	return v
}

func (l *freeList[T]) put(v *T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.free = append(l.free, v)
}
