package kernel

import "github.com/mxcomm/mxcomm/internal/format"

const decodeBlock = 32

func (w *worker) decodeTile(t *tile) {
	dst := t.in(w.Tensor, w.DType)
	dst.stream = w.stream
	if w.castsDirectly() {
		src := w.inData(t, t.at)
		w.move(w.storeOp(), w.Factor, &dst, &src, t.Rows, t.Cols)
		return
	}
	// Only a move can stream rows that start within a cache line.
	if w.plainDecode() && w.fits(decodeBlock) && (!dst.stream || t.Cols < minPeeled || dst.wholeLines(t.Rows, t.Cols)) {
		w.decodeTo(&dst, t, 0)
		return
	}
	sum := w.inStage(&w.stage)
	w.decodeTo(&sum, t, 0)
	for term := 1; term < w.Terms; term++ {
		next := w.inStage(&w.spare)
		if w.isCast() {
			next = w.inData(t, t.at+term*w.termBytes())
		} else {
			w.decodeTo(&next, t, term*w.termBytes())
		}
		w.move(add, 1, &sum, &next, t.Rows, t.Cols)
	}
	op := w.storeOp()
	if w.plainDecode() && w.DType == format.Float32 {
		op = copyBits
	}
	w.move(op, w.Factor, &dst, &sum, t.Rows, t.Cols)
}

// decodeTo decodes whole groups to float32, from the term that starts at Data[base].
func (w *worker) decodeTo(dst *view, t *tile, base int) {
	if w.isCast() {
		src := w.inData(t, base+t.at)
		w.move(multiply, 1, dst, &src, t.Rows, t.Cols)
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
	mode := cached
	if dst.stream && dst.wholeLines(t.Rows, t.Cols) {
		mode = streamed
	}
	if kind := w.Spec.Kind(); kind == format.MX4 {
		a.aux = address(mx4Scales[:])
		w.simd.decodeMX4[w.group/16][mode](a)
	} else {
		w.codec.dequantize[kind][mode](a)
	}
}
