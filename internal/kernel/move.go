package kernel

import "github.com/mxcomm/mxcomm/internal/format"

// view is rows of values in memory, from b[0] on.
type view struct {
	b      []byte
	dtype  format.DType
	stream bool // Whether stores should bypass the cache.
	stride int  // In bytes.
	ahead  int  // Bytes from here to the next tile.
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

// minPeeled is the shortest row, in values, of which it pays to stream the
// whole lines and store the ends through the cache.
const minPeeled = 256

// moveOp is what a move does with each value.
type moveOp uint8

const (
	copyBits   moveOp = iota // dst = src
	keepFinite               // dst = src, or 0 where that is not finite
	multiply                 // dst = factor*src
	add                      // dst += factor*src
)

// move converts rows of values. One side is float32, and both are for copyBits and keepFinite.
func (w *worker) move(op moveOp, factor float32, dst, src *view, rows, cols int) {
	dstSize, srcSize := dst.dtype.Size(), src.dtype.Size()
	if dst.stride == cols*dstSize && src.stride == cols*srcSize {
		rows, cols = 1, rows*cols
	}
	if cols < minLanes {
		moveValues(op, factor, dst, src, rows, cols)
		return
	}
	mode := cached
	if dst.stream && dst.wholeLines(rows, cols) {
		mode = streamed
	} else if dst.stream && cols >= minPeeled && (rows == 1 || dst.stride%cacheLine == 0) {
		w.movePeeled(op, factor, dst, src, rows, cols)
		return
	}
	s := w.simd
	if cols < s.lanes {
		s = s.narrow
	}
	a := &w.args
	a.dst, a.dstStride, a.dstAhead, a.dstLast = dst.start(rows, cols), dst.stride, dst.ahead, (cols-s.lanes)*dstSize
	a.src, a.srcStride, a.srcAhead, a.srcLast = src.start(rows, cols), src.stride, src.ahead, (cols-s.lanes)*srcSize
	a.rows, a.factor = rows, factor
	switch op {
	case copyBits:
		s.copy[mode](a)
	case keepFinite:
		s.keepFinite[cached](a)
	case multiply:
		s.multiply[dst.dtype][src.dtype][mode](a)
	case add:
		s.add[dst.dtype][src.dtype](a)
	}
}

// movePeeled moves the whole cache lines of each row apart from its two ends.
func (w *worker) movePeeled(op moveOp, factor float32, dst, src *view, rows, cols int) {
	size := dst.dtype.Size()
	head := int(-address(dst.b)%cacheLine) / size
	tail := cols - (cols-head)%(cacheLine/size)
	for _, part := range [...][2]int{{0, head}, {head, tail}, {tail, cols}} {
		if n := part[1] - part[0]; n > 0 {
			d, s := dst.skip(part[0]), src.skip(part[0])
			d.stream = d.wholeLines(rows, n)
			w.move(op, factor, &d, &s, rows, n)
		}
	}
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
			case keepFinite:
				x = residue(x, 0)
			case add:
				x = float32(factor*x) + load(d, dst.dtype, i)
			default:
				x *= factor
			}
			store(d, dst.dtype, i, x)
		}
	}
}
