package kernel

import (
	"math"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// rotatedOverrun is how far a routine may reach past its last group: it moves codes 16 bytes at a time.
const rotatedOverrun = 16

// rotatedNotes is what the encoder's routines pass on about a tile's groups. gen/rotated.go has the same layout.
type rotatedNotes struct {
	scales                          [tileGroups]uint32 // As float32, to be cut short.
	peaks, binades, energies, gains [tileGroups]uint32
	vectors                         [tileGroups * maxLanes]uint32
}

const tileGroups = tileValues / format.RotatedGroup

// rotatedTables is a format as the routines of gen/rotated.go take it, which has the same layout.
type rotatedTables struct {
	// For a vector of codes: the bytes that hold each, and the shift that then brings it to the top, or to the bottom.
	codeBytes             [4 * maxLanes]byte
	codeShifts, lowShifts [maxLanes]uint32

	// For codes of up to four bits: the levels, by a code and by a position's first
	// three fraction bits. An exclusive or with the code, at the top, completes the former.
	byCode     [maxLanes]uint32
	byPosition [maxLanes]float32

	// For a quad whose lanes have four codes each, at the top: the shift that
	// starts even lanes on a byte, and the bytes to take from even and odd lanes.
	align               [4]uint32
	evenBytes, oddBytes [16]byte

	position, level [4]float32
	gain            float32
	mask            uint32 // Of a position's bits that its code keeps.
	byteMask        uint32 // Of a code at the top of each byte.

	// The unused bits beside a code in a byte, two codes in 16 bits, and a code in 32.
	byteGap, gap16, codeGap uint32
}

var allRotatedTables = func() (all [format.Kinds - format.Rot2]rotatedTables) {
	const zero = 0x80 // As an index of a byte.
	for k := range all {
		r, t := (format.Rot2 + format.Kind(k)).Rotation(), &all[k]
		b := r.Bits
		t.position, t.level, t.gain = r.Position, r.Level, r.Gain()
		t.mask, t.byteMask = math.Float32bits(2)|(1<<23-1<<(24-b)), uint32(0x100-0x100>>b)*0x01010101
		t.byteGap, t.gap16, t.codeGap = uint32(8-b), uint32(16-2*b), uint32(32-b)
		t.align = [4]uint32{uint32(32 - 4*b), 0, uint32(32 - 4*b), 0}
		for i := range maxLanes {
			copy(t.codeBytes[4*i:], []byte{byte(i * b / 8), byte((i*b + b - 1) / 8), zero, zero})
			t.codeShifts[i], t.lowShifts[i] = uint32(32-b-i*b%8), uint32(i*b%8)
			t.byCode[i] = math.Float32bits(rotatedLevels[b][i%(1<<(b-1))]) ^ uint32(i)<<(32-b)&^signBit
			t.byPosition[i] = rotatedLevels[b][i%8<<b>>4]
		}
		for i := range 16 {
			t.evenBytes[i], t.oddBytes[i] = zero, zero
			if pair, at := i/b, i%b; pair < 2 {
				if 2*at < b {
					t.evenBytes[i] = byte(8*pair + at)
				}
				if at >= b/2 {
					t.oddBytes[i] = byte(8*pair + 8 - b + at)
				}
			}
		}
	}
	return all
}()

// rotatedStrips takes a piece's whole groups, and then each column of short ones.
func (w *worker) rotatedStrips(p format.Piece, at int) {
	if p.Stride == p.Cols && p.Cols%format.RotatedGroup == 0 {
		p.Rows, p.Cols = 1, p.Rows*p.Cols
	}
	whole, short := format.RotatedGroups(p.Cols)
	rowBytes := w.Spec.Size(1, p.Cols)
	for _, n := range [...]int{whole * format.RotatedGroup, short[0], short[1]} {
		if n == 0 {
			continue
		}
		w.setGroup(format.RotatedGroup)
		w.sent, w.rowBytes = min(n, format.RotatedGroup), rowBytes
		w.rotatedStrip(format.Piece{Offset: p.Offset, Rows: p.Rows, Cols: min(n, p.Cols), Stride: p.Stride}, at)
		p.Offset, p.Cols, at = p.Offset+n, p.Cols-n, at+w.Spec.Size(1, n)
	}
}

func (w *worker) rotatedStrip(p format.Piece, at int) {
	if w.setCols(p.Cols); w.groups <= tileGroups {
		for row, rows := 0, tileGroups/w.groups; row < p.Rows; row += rows {
			t := tile{Piece: p, at: at + row*w.rowBytes, ahead: rows * p.Stride}
			t.Offset, t.Rows = p.Offset+row*p.Stride, min(rows, p.Rows-row)
			w.tile(&t)
		}
		return
	}
	for row := range p.Rows {
		for col := 0; col < p.Cols; col += tileValues {
			t := rowPart(p, row, col, tileValues, at+row*w.rowBytes+col/format.RotatedGroup*w.groupBytes)
			w.setCols(t.Cols)
			w.tile(&t)
		}
	}
}

// backToBack reports whether the tile's bytes are whole groups with nothing between them.
func (w *worker) backToBack(t *tile) bool {
	return w.sent == format.RotatedGroup && (t.Rows == 1 || w.rowBytes == w.groups*w.groupBytes)
}

// shapeRotated sets what all the rotated routines read, and returns the address of v.
func (w *worker) shapeRotated(v *view, t *tile) uintptr {
	a, kind := &w.args, w.Spec.Kind()
	a.tables, a.rotated = uintptr(unsafe.Pointer(&allRotatedTables[kind-format.Rot2])), address(w.term[:])
	a.quarter = 4 * kind.Rotation().Bits
	start, _ := w.shape(v, t.Rows, 0)
	return start
}

func (w *worker) rotatedVariant() int {
	if w.Spec.Kind() <= format.Rot4 && w.simd.quantizeRotated[1] != nil {
		return 1
	}
	return 0
}

func (w *worker) encodeRotated(t *tile, src *view) {
	a, size := &w.args, w.size(t)
	// A routine may run over into the bytes of later tiles and strips, but no further.
	dst, direct := w.scratch[:], w.backToBack(t) && w.end-t.at >= size+rotatedOverrun
	if direct {
		dst = w.Data[t.at:]
	}
	a.src, a.srcAhead = w.shapeRotated(src, t), src.ahead
	a.dst, a.aux, a.step = address(dst[:size+rotatedOverrun]), uintptr(unsafe.Pointer(&w.notes)), a.quarter/2
	a.groupBytes = w.groupBytes
	s, pack := w.simd, w.simd.packRotated
	if w.Spec.Kind() == format.Rot4 {
		pack = s.packRot4
	}
	for _, pass := range [...]routine{s.groupPeaks, s.binades, s.rotate, s.gains, s.quantizeRotated[w.rotatedVariant()], s.rotatedScales, pack} {
		pass(a)
	}
	for i, scale := range w.notes.scales[:t.Rows*w.groups] {
		putRotatedScale(dst[i*w.groupBytes:][:w.groupBytes], uint16(scale>>16))
	}
	if direct {
		return
	}
	rowBytes := w.groups * w.groupBytes
	codeBytes := rowBytes - w.groupBytes + w.Spec.GroupBytes(w.sent) - format.RotatedScaleBytes
	for row := range t.Rows {
		to, from := w.Data[t.at+row*w.rowBytes:], dst[row*rowBytes:][:rowBytes]
		copy(to, from[:codeBytes])
		to[codeBytes], to[codeBytes+1] = from[rowBytes-2], from[rowBytes-1]
	}
}

// decodeRotated decodes the tile whose bytes start at src[0].
func (w *worker) decodeRotated(dst *view, t *tile, src []byte, factor float32) {
	a, reach := &w.args, w.size(t)+rotatedOverrun
	if !w.backToBack(t) || len(src) < reach {
		rowBytes := w.groups * w.groupBytes
		codeBytes := rowBytes - w.groupBytes + w.Spec.GroupBytes(w.sent) - format.RotatedScaleBytes
		for row := range t.Rows {
			to, from := w.scratch[row*rowBytes:][:rowBytes], src[row*w.rowBytes:]
			for n := copy(to, from[:codeBytes]); n < rowBytes-format.RotatedScaleBytes; n *= 2 {
				copy(to[n:], to[:n])
			}
			to[rowBytes-2], to[rowBytes-1] = from[codeBytes], from[codeBytes+1]
		}
		src = w.scratch[:]
	}
	a.dst, a.dstAhead, a.src, a.srcAhead = w.shapeRotated(dst, t), dst.ahead, address(src[:reach]), dataAhead
	a.factor, a.step = factor, a.quarter*w.simd.lanes/32
	w.simd.decodeRotated[w.rotatedVariant()][dst.modeFor(t.Rows, t.Cols)](a)
}
