package kernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

const decodeBlock = 32

// decodesInPlace reports whether a routine can write the tile to the tensor
// itself. Only a move can stream part of a row, and MX4's routines count on a finite factor.
func (w *worker) decodesInPlace(t *tile) bool {
	dst := w.destination(t)
	return w.castsDirectly() ||
		w.Terms == 1 && w.fits(decodeBlock) && magnitude(w.Factor) < infBits && !dst.peels(t.Rows, t.Cols)
}

func (w *worker) destination(t *tile) view {
	dst := t.in(w.Tensor, w.DType)
	dst.mode = w.mode
	return dst
}

func (w *worker) decodeTile(t *tile) {
	dst := w.destination(t)
	if w.decodesInPlace(t) {
		w.decodeTo(&dst, t, 0, w.Factor)
		return
	}
	sum := w.inStage(&w.stage)
	w.decodeTo(&sum, t, 0, 1)
	for term := 1; term < w.Terms; term++ {
		sum.mode = added
		w.decodeTo(&sum, t, term*w.termBytes(), 1)
	}
	op := multiply
	if w.Factor == 1 && !w.Add && w.DType == format.Float32 {
		op = copyBits
	}
	w.move(op, w.Factor, &dst, &sum, t.Rows, t.Cols)
}

// decodeTo decodes whole groups of the term that starts at Data[base]. Only a
// cast can have a destination other than float32.
func (w *worker) decodeTo(dst *view, t *tile, base int, factor float32) {
	if w.isCast() {
		src := w.inData(t, base+t.at)
		w.move(w.castOp(), factor, dst, &src, t.Rows, t.Cols)
		return
	}
	a, src := &w.args, w.Data[base+t.at:]
	start, reach := w.shape(dst, t.Rows, decodeBlock)
	if reach > len(src) || t.scaleAt != 0 {
		n := copy(w.scratch[:], src[:w.size(t)])
		if t.scaleAt != 0 {
			copy(w.scratch[n:], w.Data[base+t.scaleAt:][:4])
		}
		src = w.scratch[:]
	}
	a.dst, a.dstAhead, a.src, a.srcAhead = start, dst.ahead, address(src[:reach]), dataAhead
	a.factor = factor
	mode := dst.modeFor(t.Rows, t.Cols)
	if kind := w.Spec.Kind(); kind == format.MX4 {
		a.aux = address(mx4Scales[:])
		w.simd.decodeMX4[w.group/16][mode](a)
	} else {
		w.codec.dequantize[kind][mode](a)
	}
}
