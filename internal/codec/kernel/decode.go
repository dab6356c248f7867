package kernel

import "github.com/mxcomm/mxcomm/internal/codec/format"

const decodeBlock = 32

// decodesInPlace reports whether a routine can write the tile to the tensor
// itself. Only a move can stream part of a row, and the routines of MX4 and the rotated codecs count on a finite factor.
func (w *worker) decodesInPlace(t *tile) bool {
	dst := w.destination(t)
	return !w.saturates() && (w.castsDirectly() ||
		w.Terms == 1 && w.fits(decodeBlock) && magnitude(w.Factor) < infBits && !dst.peels(t.Rows, t.Cols))
}

func (c *Job) saturates() bool {
	return c.Saturate && c.DType != format.Float32
}

func (w *worker) destination(t *tile) view {
	dst := t.in(w.Tensor, w.DType)
	dst.mode = w.mode
	return dst
}

func (w *worker) decodeTile(t *tile) {
	dst := w.destination(t)
	if w.decodesInPlace(t) {
		w.decodeTo(&dst, t, w.Data, 0, w.Factor)
		return
	}
	sum, factor := w.inStage(&w.stage), w.Factor
	w.addTiles(&sum, t, w.Data, w.Terms, 0)
	if w.saturates() {
		if factor != 1 {
			product := w.inStage(&w.spare)
			w.move(multiply, factor, &product, &sum, t.Rows, t.Cols)
			sum, factor = product, 1
		}
		w.snap(w.DType.Saturation(), &sum, t.Rows)
	}
	op := multiply
	if w.Factor == 1 && !w.Add && w.DType == format.Float32 {
		op = copyBits
	}
	w.move(op, factor, &dst, &sum, t.Rows, t.Cols)
}

// addTiles stages the sum of the terms in data. A tile's bytes lie shift further on in a term than in Data.
func (w *worker) addTiles(sum *view, t *tile, data []byte, terms, shift int) {
	amend := amendment(w.Spec.Kind(), w.DType)
	for term := range terms {
		base := shift + term*(len(data)/terms)
		switch {
		case amend == (format.Snap{}) || !mayNeedAmendment(data[base+t.at:][:w.size(t)], w.groupBytes):
			w.decodeTo(sum, t, data, base, 1)
		case term == 0:
			w.decodeTo(sum, t, data, base, 1)
			w.snap(amend, sum, t.Rows)
		default:
			one := w.inStage(&w.term)
			w.decodeTo(&one, t, data, base, 1)
			w.snap(amend, &one, t.Rows)
			w.move(multiply, 1, sum, &one, t.Rows, t.Cols)
		}
		sum.mode = added
	}
}

// decodeTo decodes whole groups of the term that starts at data[base]. Only a
// cast can have a destination other than float32.
func (w *worker) decodeTo(dst *view, t *tile, data []byte, base int, factor float32) {
	if w.isCast() {
		src := castView(data[base+t.at:], castType(w.Spec.Kind()), t)
		w.move(w.castOp(), factor, dst, &src, t.Rows, t.Cols)
		return
	}
	a, src := &w.args, data[base+t.at:]
	if w.Spec.Kind().Rotated() {
		w.decodeRotated(dst, t, src, factor)
		return
	}
	start, reach := w.shape(dst, t.Rows, decodeBlock)
	if reach > len(src) || t.scaleAt != 0 {
		n := copy(w.scratch[:], src[:w.size(t)])
		if t.scaleAt != 0 {
			copy(w.scratch[n:], data[base+t.scaleAt:][:4])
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
