package kernel

import (
	"cmp"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

const (
	// tileValues keeps two tiles and the data passing by within the
	// first-level cache. A tile grows to maxTileValues to hold one group.
	tileValues    = 2048
	maxTileValues = 4096

	// longTile is how many tiles a routine takes at once, if it needs no buffer.
	// Assembly cannot be preempted, so there is a bound.
	longTile = 16

	// dataAhead is how far ahead, in bytes, decoders prefetch their input.
	dataAhead = 1024
)

// streamBytes is the size of a destination from which stores bypass the cache.
// It is the size of the whole tensor that counts, not of the pieces of one
// call: what an exchange writes first is evicted before it ends.
var streamBytes = 16 << 20

// tile is a part of a piece, in whole groups unless it is part of a long row.
type tile struct {
	format.Piece
	at      int // Where its bytes start in Data.
	ahead   int // Values from each of its own to the one to prefetch.
	scaleAt int // Where the scale is in Data for part of a long row, and else 0.
}

// layout is how the rows of a tile lie in the staging buffers and in Data.
type layout struct {
	codec      *simd // Whose vectors fit a group.
	group      int   // Values.
	width      int   // Of a staged group: a scaled one is filled to whole vectors.
	groupBytes int
	cols       int
	groups     int // In a row.
	staged     int // Values in a staged row.

	// A tile of a rotated codec has groups of one length, and so only some of a row's bytes.
	sent     int // Codes of a group that are in Data.
	rowBytes int
}

func (w *worker) setGroup(g int) {
	w.layout = layout{codec: w.simd, group: g, width: g, groupBytes: w.Spec.GroupBytes(g)}
	if w.Spec.Kind().Scaled() {
		if g <= minLanes {
			w.codec = cmp.Or(w.simd.narrow, w.simd)
		}
		w.width = roundUp(g, w.codec.lanes)
	}
}

func (w *worker) setCols(cols int) {
	if cols != w.cols {
		w.cols, w.groups, w.zeroFilled = cols, ceilDiv(cols, w.group), false
		w.staged = w.groups * w.width
	}
}

// tuned encodes or decodes a piece whose bytes start at Data[at].
func (w *worker) tuned(p format.Piece, at int) {
	w.end = at + w.Spec.Size(p.Rows, p.Cols)
	if w.Spec.Kind().Rotated() {
		w.rotatedStrips(p, at)
		return
	}
	g := cmp.Or(w.Spec.Group(), p.Cols)
	if g > maxTileValues {
		w.longRows(p, at)
		return
	}
	w.setGroup(g)
	if p.Stride == p.Cols && p.Cols%g == 0 && w.width == g {
		p.Rows, p.Cols = 1, p.Rows*p.Cols
	}
	if w.copiesBits() && (p.Rows == 1 && w.mode == cached || w.sums()) {
		w.reference(p, at) // Go's copy is as quick.
		return
	}
	w.setCols(p.Cols)
	if w.prefersNarrow(p) {
		w.codec = w.simd.narrow
	}
	groups := max(tileValues/w.width, 1)
	if w.groups <= groups {
		rows, rowBytes := groups/w.groups, w.groups*w.groupBytes
		t := tile{Piece: p, at: at, ahead: rows * p.Stride}
		for left := p.Rows; left > 0; left -= t.Rows {
			if t.Rows = min(longTile*rows, left); !w.needsNoBuffer(&t) {
				t.Rows = min(rows, left)
			}
			w.tile(&t)
			t.Offset += t.Rows * p.Stride
			t.at += t.Rows * rowBytes
		}
		return
	}
	n := groups * g
	for row := range p.Rows {
		for col := 0; col < p.Cols; {
			t := rowPart(p, row, col, n, at)
			w.setCols(t.Cols)
			// The last part of a row stays short, to prefetch the next row.
			if more := min((p.Cols-col-1)/n, longTile); more > 1 && w.needsNoBuffer(&t) {
				t.Cols *= more
				w.setCols(t.Cols)
			}
			w.tile(&t)
			col += t.Cols
			at += w.groups * w.groupBytes
		}
	}
}

// prefersNarrow reports whether the piece is MX4 that narrower vectors encode quicker.
func (w *worker) prefersNarrow(p format.Piece) bool {
	narrow := w.simd.narrow
	if narrow == nil || w.Spec.Kind() != format.MX4 || w.Decode || w.Residual != nil || w.sums() {
		return false
	}
	// Narrower vectors on the tensor itself beat wider ones on a staged copy.
	return w.simd.narrowMX4 && !w.Spec.Stochastic() || p.Rows > 1 && !w.fits(w.encodeBlock()) && w.fits(8*narrow.lanes)
}

// needsNoBuffer reports whether the tile takes one routine, whose length no buffer bounds.
func (w *worker) needsNoBuffer(t *tile) bool {
	if w.Decode {
		return w.decodesInPlace(t)
	}
	return w.encodesInPlace() && !w.Spec.Kind().Scaled() && !w.Spec.Stochastic()
}

// rowPart is the tile of at most n values from a column of a row on.
func rowPart(p format.Piece, row, col, n, at int) tile {
	t := tile{at: at, ahead: n}
	t.Offset, t.Rows, t.Cols = p.Offset+row*p.Stride+col, 1, min(n, p.Cols-col)
	if col+n >= p.Cols && row+1 < p.Rows {
		t.ahead = p.Stride - col
	}
	return t
}

// longRows handles rows that have one scale and do not fit a tile. Each part
// of a row passes for a group of its own. Encoding reads the row twice.
func (w *worker) longRows(p format.Piece, at int) {
	for row := range p.Rows {
		part := func(col int) tile {
			t := rowPart(p, row, col, tileValues, at+col)
			t.scaleAt = at + p.Cols
			w.setGroup(t.Cols)
			w.setCols(t.Cols)
			return t
		}
		if !w.Decode {
			var peak uint32
			for col := 0; col < p.Cols; col += tileValues {
				t := part(col)
				peak = max(peak, w.tilePeak(&t))
			}
			store(w.Data[at+p.Cols:], format.Float32, 0, scaleOf(w.Spec.Kind(), peak))
		}
		for col := 0; col < p.Cols; col += tileValues {
			t := part(col)
			w.tile(&t)
		}
		at += w.Spec.GroupBytes(p.Cols)
	}
}

func (w *worker) tile(t *tile) {
	if w.Decode {
		w.decodeTile(t)
	} else {
		w.encodeTile(t)
	}
}

// in views a tile in a tensor.
func (t *tile) in(b []byte, dtype format.DType) view {
	size := dtype.Size()
	return view{b: b[t.Offset*size:], dtype: dtype, stride: t.Stride * size, ahead: t.ahead * size}
}

// inStage views a tile in a staging buffer.
func (w *worker) inStage(buffer *stage) view {
	return view{b: raw.Bytes(buffer[:]), stride: 4 * w.staged}
}

// castView views the bytes of a cast's tile, which start at b[0].
func castView(b []byte, dtype format.DType, t *tile) view {
	return view{b: b, dtype: dtype, stride: t.Cols * dtype.Size(), ahead: tileValues * dtype.Size()}
}

// isCast reports whether the codec is none, bf16 or fp16.
func (w *worker) isCast() bool { return w.Spec.Kind() < format.MX4 }

// castsDirectly reports whether one move takes values between Data and the tensor.
func (w *worker) castsDirectly() bool {
	return w.isCast() && w.Residual == nil && w.Terms == 1 && (w.DType == format.Float32 || w.Spec.Kind() == format.None)
}

// fits reports whether a routine can work on the tensor itself. An MX4
// routine takes blocks of that many values.
func (w *worker) fits(block int) bool {
	return !w.isCast() && w.DType == format.Float32 && w.staged == w.cols &&
		(w.Spec.Kind() != format.MX4 || w.cols&(block-1) == 0)
}

// shape sets the loops of a codec's routine over the rows of v, and returns
// its address and how far the routine reaches in the encoded bytes. Staged
// rows count as one, whose last MX4 block may hold leftovers.
func (w *worker) shape(v *view, rows, block int) (start uintptr, reach int) {
	a, values, groups := &w.args, w.staged, w.groups
	if rows > 1 && v.stride == 4*values {
		rows, values, groups = 1, rows*values, rows*groups
	}
	a.rows, a.gap = rows, v.stride-4*values
	if w.Spec.Kind() == format.MX4 {
		a.count = ceilDiv(values, block)
		return v.start(rows, a.count*block), rows * a.count * (block/2 + block/w.group)
	}
	a.count, a.width, a.groupBytes = groups, w.width, w.groupBytes
	return v.start(rows, values), (rows*groups-1)*w.groupBytes + max(w.width, w.groupBytes)
}

// size is the bytes of a tile in Data. For part of a long row, it leaves out the scale.
func (w *worker) size(t *tile) int {
	if t.scaleAt != 0 {
		return t.Cols
	}
	return t.Rows * w.groups * w.groupBytes
}
