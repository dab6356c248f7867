package tensorfile

import "slices"

// tileRun is the number of values that a read or write moves at the least,
// edges aside. A tile holds at most (2*tileRun)^2. It is no power of two, so
// that a tile's columns do not share cache sets.
const tileRun = 1000

type mover func(values []float32, offset int64) error

// transpose reads an array in Fortran order and writes it in C order, a tile at
// a time. A tile is long on the first axes, where reads are contiguous, and on
// the last, where writes are, so each value moves once and in bulk.
func transpose(shape []int, read, write mover) error {
	shape = slices.DeleteFunc(slices.Clone(shape), func(d int) bool { return d == 1 })
	tile, tiles, size := contiguous(shape), make([]int, len(shape)), 1
	for axis, extent := range reversed(contiguous(reversed(shape))) {
		tile[axis] = max(tile[axis], extent)
		tiles[axis] = (shape[axis] + tile[axis] - 1) / tile[axis]
		size *= tile[axis]
	}
	in, out := make([]float32, size), make([]float32, size)
	index, origin, extent := make([]int, len(shape)), make([]int, len(shape)), make([]int, len(shape))
	for more := true; more; more = advance(index, tiles) {
		for axis := range shape {
			origin[axis] = index[axis] * tile[axis]
			extent[axis] = min(tile[axis], shape[axis]-origin[axis])
		}
		// Fortran order is C order with the axes reversed.
		if err := moveBox(read, in, reversed(shape), reversed(origin), reversed(extent)); err != nil {
			return err
		}
		reorder(out, in, extent)
		if err := moveBox(write, out, shape, origin, extent); err != nil {
			return err
		}
	}
	return nil
}

// contiguous is the smallest box that has runs of tileRun values in C order.
func contiguous(shape []int) []int {
	box, need := make([]int, len(shape)), tileRun
	for axis, d := range slices.Backward(shape) {
		box[axis] = min(d, need)
		need = (need + box[axis] - 1) / box[axis]
	}
	return box
}

// moveBox moves a box of a C-order array to or from buf, run by run.
func moveBox(move mover, buf []float32, shape, origin, extent []int) error {
	outer := len(shape) - 1 // the axes from this one on make up a run
	run := extent[outer]
	for outer > 0 && extent[outer] == shape[outer] {
		outer--
		run *= extent[outer]
	}
	index := make([]int, len(shape))
	for more := true; more; more = advance(index[:outer], extent) {
		var offset int64
		for axis, d := range shape {
			offset = offset*int64(d) + int64(origin[axis]+index[axis])
		}
		if err := move(buf[:run], offset); err != nil {
			return err
		}
		buf = buf[run:]
	}
	return nil
}

// reorder copies src, in Fortran order, to dst in C order.
func reorder(dst, src []float32, shape []int) {
	last := len(shape) - 1
	index := make([]int, last)
	for more := true; more; more = advance(index, shape) {
		start, stride := 0, 1
		for axis, i := range index {
			start += i * stride
			stride *= shape[axis]
		}
		for i := range shape[last] {
			dst[i] = src[start+i*stride]
		}
		dst = dst[shape[last]:]
	}
}

// advance steps index in C order, and reports false after the last.
func advance(index, shape []int) bool {
	for axis := len(index) - 1; axis >= 0; axis-- {
		if index[axis]++; index[axis] < shape[axis] {
			return true
		}
		index[axis] = 0
	}
	return false
}

func reversed(s []int) []int {
	s = slices.Clone(s)
	slices.Reverse(s)
	return s
}
