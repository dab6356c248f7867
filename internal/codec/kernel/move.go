package kernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

// view is rows of values in memory, from b[0] on.
type view struct {
	b      []byte
	dtype  format.DType
	mode   mode   // For a destination; streamed is only a wish.
	stride int    // In bytes.
	ahead  int    // Bytes from here to the next tile.
	second []byte // For a source: other values, laid out like b.
}

// skip drops n columns.
func (v view) skip(n int) view {
	v.b = v.b[n*v.dtype.Size():]
	return v
}

// start is the address for assembly that will touch this many rows and
// columns. It panics where they do not fit.
func (v *view) start(rows, cols int) uintptr {
	_ = v.b[(rows-1)*v.stride+cols*v.dtype.Size()-1]
	return address(v.b)
}

// wholeLines reports whether the rows are made of aligned cache lines.
func (v *view) wholeLines(rows, cols int) bool {
	return (int(address(v.b))|cols*v.dtype.Size())%cacheLine == 0 && (rows == 1 || v.stride%cacheLine == 0)
}

// modeFor is how a routine can store to these rows.
func (v *view) modeFor(rows, cols int) mode {
	if v.mode == streamed && !v.wholeLines(rows, cols) {
		return cached
	}
	return v.mode
}

// peels reports whether only part of each row can be streamed, and is worth it.
func (v *view) peels(rows, cols int) bool {
	return v.modeFor(rows, cols) != v.mode && cols >= minPeeled && (rows == 1 || v.stride%cacheLine == 0)
}

// minPeeled is the shortest row, in values, of which it pays to stream the
// whole lines and store the ends through the cache.
const minPeeled = 256

// moveOp is what a move does with each value.
type moveOp uint8

const (
	multiply    moveOp = iota // factor*src
	copyBits                  // src
	feedBack                  // src + factor*second
	keepResidue               // residue(src, second)
)

// move converts rows of values. One side is float32, and both are unless it multiplies.
func (w *worker) move(op moveOp, factor float32, dst, src *view, rows, cols int) {
	if dst.stride == cols*dst.dtype.Size() && src.stride == cols*src.dtype.Size() {
		rows, cols = 1, rows*cols
	}
	if !dst.peels(rows, cols) {
		w.moveRows(op, factor, dst, src, rows, cols)
		return
	}
	size := dst.dtype.Size()
	head := int(-address(dst.b)%cacheLine) / size
	tail := cols - (cols-head)%(cacheLine/size)
	for _, part := range [...][2]int{{0, head}, {head, tail}, {tail, cols}} {
		d, s := dst.skip(part[0]), src.skip(part[0])
		w.moveRows(op, factor, &d, &s, rows, part[1]-part[0])
	}
}

func (w *worker) moveRows(op moveOp, factor float32, dst, src *view, rows, cols int) {
	if cols < minLanes {
		moveValues(op, factor, dst, src, rows, cols)
		return
	}
	dstSize, srcSize := dst.dtype.Size(), src.dtype.Size()
	s := w.simd
	if cols < s.lanes {
		s = s.narrow
	}
	a := &w.args
	a.dst, a.dstStride, a.dstAhead, a.dstLast = dst.start(rows, cols), dst.stride, dst.ahead, (cols-s.lanes)*dstSize
	a.src, a.srcStride, a.srcAhead, a.srcLast = src.start(rows, cols), src.stride, src.ahead, (cols-s.lanes)*srcSize
	a.rows, a.factor = rows, factor
	a.second = int(address(src.second) - a.src)
	switch op {
	case multiply:
		s.multiply[dst.dtype][src.dtype][dst.modeFor(rows, cols)](a)
	case copyBits:
		s.copy[dst.modeFor(rows, cols)](a)
	case feedBack:
		s.feedBack(a)
	case keepResidue:
		s.residue(a)
	}
}

// snap applies s to staged rows, and to their fill.
func (w *worker) snap(s format.Snap, v *view, rows int) {
	if s == (format.Snap{}) {
		return
	}
	// A stage has room past its last row for a whole vector.
	values := max(rows*v.stride/4, w.simd.lanes)
	a := &w.args
	a.src, a.srcAhead, a.srcLast = v.start(1, values), 0, 4*(values-w.simd.lanes)
	a.dst, a.dstAhead, a.dstLast = a.src, 0, a.srcLast
	a.rows, a.snapLow, a.snapHigh, a.snapTo = 1, s.Low, s.High, s.To
	w.simd.snap(a)
}

// moveValues is move for rows shorter than any vector.
func moveValues(op moveOp, factor float32, dst, src *view, rows, cols int) {
	for row := range rows {
		d, s := dst.b[row*dst.stride:], src.b[row*src.stride:]
		if op == copyBits {
			copy(d[:4*cols], s)
			continue
		}
		for i := range cols {
			x := load(s, src.dtype, i)
			switch op {
			case feedBack:
				x += float32(factor * load(src.second[row*src.stride:], format.Float32, i))
			case keepResidue:
				x = residue(x, load(src.second[row*src.stride:], format.Float32, i))
			default:
				x = float32(factor * x)
			}
			if dst.mode == added {
				x += load(d, dst.dtype, i)
			}
			store(d, dst.dtype, i, x)
		}
	}
}
