package kernel

import (
	"math"
	"slices"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

func (w *worker) encodeBlock() int { return 8 * w.codec.lanes }

// encodesInPlace reports whether a routine can read the tile from the tensor itself.
func (w *worker) encodesInPlace() bool {
	return !w.sums() && (w.castsDirectly() || w.Residual == nil && w.fits(w.encodeBlock()))
}

func (w *worker) encodeTile(t *tile) {
	var src view
	w.source(&src, t)
	switch {
	case w.isCast():
		dst := castView(w.Data[t.at:], castType(w.Spec.Kind()), t)
		dst.mode = w.mode
		w.move(w.castOp(), 1, &dst, &src, t.Rows, t.Cols)
	case w.Spec.Kind().Rotated():
		w.encodeRotated(t, &src)
	default:
		w.encodeGroups(t, &src)
	}
	if w.Residual != nil {
		decoded, residual := w.inStage(&w.spare), t.in(raw.Bytes(w.Residual), format.Float32)
		w.decodeTo(&decoded, t, w.Data, 0, 1)
		src.second = decoded.b
		w.move(keepResidue, 1, &residual, &src, t.Rows, t.Cols)
	}
}

func (w *worker) castOp() moveOp {
	if w.copiesBits() {
		return copyBits
	}
	return multiply
}

// source views a tile's inputs: in the tensor where that will do, and else
// staged as float32 in whole groups.
func (w *worker) source(src *view, t *tile) {
	if !w.sums() {
		*src = t.in(w.Tensor, w.DType)
	}
	if w.encodesInPlace() {
		return
	}
	// Moves leave the fill alone, and the first tile of a width has the most rows.
	if w.staged != w.cols && !w.zeroFilled {
		clear(w.stage[:t.Rows*w.staged])
		w.zeroFilled = true
	}
	staged := w.inStage(&w.stage)
	switch {
	case w.sums() || w.DType != format.Float32:
		if w.sums() {
			w.stageSum(&staged, t)
		} else {
			w.move(multiply, 1, &staged, src, t.Rows, t.Cols)
		}
		if w.Residual != nil {
			sum, residual := staged, t.in(raw.Bytes(w.Residual), format.Float32)
			sum.mode = added
			w.move(multiply, w.Factor, &sum, &residual, t.Rows, t.Cols)
		}
	case w.Residual != nil:
		src.second = raw.Bytes(w.Residual[t.Offset:])
		w.move(feedBack, w.Factor, &staged, src, t.Rows, t.Cols)
	default:
		w.move(copyBits, 1, &staged, src, t.Rows, t.Cols)
	}
	*src = staged
}

func (w *worker) encodeGroups(t *tile, src *view) {
	a := &w.args
	start, reach := w.shape(src, t.Rows, w.encodeBlock())
	a.src, a.srcAhead = start, src.ahead
	// A routine may run over into the bytes of later tiles, but no further.
	dst, direct := w.scratch[:], t.at+reach <= w.end && t.scaleAt == 0
	if direct {
		dst = w.Data[t.at:]
	}
	dst = dst[:reach]
	if w.Spec.Kind() == format.MX4 {
		w.encodeMX4(dst, t)
	} else {
		w.encodeScaled(dst, t)
	}
	if !direct {
		copy(w.Data[t.at:][:w.size(t)], dst)
	}
}

func (w *worker) encodeMX4(dst []byte, t *tile) {
	a := &w.args
	// The scale goes up where the largest mantissa exceeds this.
	limit := 1<<23 - 1 - w.Spec.ScaleAdd()
	a.dst, a.scaleAdd, a.limitLow = address(dst), (255-limit>>16<<1)*0x10001, limit&0xFFFF*0x10001
	if !w.Spec.Stochastic() {
		a.aux = address(w.spare[:])
		w.codec.encodeMX4[w.group/16](a)
		return
	}
	w.setSeeds(t)
	a.aux = address(w.seeds[:])
	a.keyLow, a.keyHigh = uint32(w.Key)+uint32(t.Offset)*format.DrawStep, uint32(w.Key>>32)
	w.codec.ditherMX4[w.group/16](a)
}

// setSeeds gives each staged value the part of format.Draw's first step that
// comes from its place in the tile.
func (w *worker) setSeeds(t *tile) {
	have, width := &w.seeded, w.staged
	if t.Rows == 1 && width <= have.Cols || t.Rows <= have.Rows && width == have.Cols && t.Stride == have.Stride {
		return
	}
	*have = format.Piece{Rows: t.Rows, Cols: width, Stride: t.Stride}
	for row := range t.Rows {
		seed, seeds := uint32(row*t.Stride)*format.DrawStep, w.seeds[row*width:][:width]
		for col := range seeds {
			seeds[col] = seed
			seed += format.DrawStep
		}
	}
}

func (w *worker) encodeScaled(dst []byte, t *tile) {
	a, kind, groups := &w.args, w.Spec.Kind(), t.Rows*w.groups
	a.aux, a.scales = address(w.inverses[:groups]), address(w.scales[:groups])
	if t.scaleAt != 0 {
		w.scales[0] = load(w.Data[t.scaleAt:], format.Float32, 0)
		w.inverses[0], a.sawNaN = 1/w.scales[0], 1
	} else {
		a.dst = address(w.spare[:])
		w.codec.peaks(a)
		src, count := a.src, a.count
		a.src, a.dst, a.count = a.dst, a.scales, groups
		a.factor, a.maxScale, a.sawNaN = kind.Largest(), kind.MaxScale(), 0
		w.codec.scales(a)
		a.src, a.count = src, count
	}
	a.dst = address(dst)
	w.codec.quantize[kind](a)
	if a.sawNaN != 0 {
		for i, scale := range w.scales[:groups] {
			if math.Float32bits(scale) == format.NaN32 {
				clear(dst[i*w.groupBytes:][:w.group])
			}
		}
	}
}

// tilePeak is the largest magnitude of a tile that is one group.
func (w *worker) tilePeak(t *tile) uint32 {
	var src view
	w.source(&src, t)
	a := &w.args
	a.src, _ = w.shape(&src, 1, 0)
	a.dst = address(w.lanePeaks[:])
	w.codec.peaks(a)
	return slices.Max(w.lanePeaks[:w.codec.lanes])
}
