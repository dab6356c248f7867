package gpukernel

import (
	"fmt"
	"math/bits"
	"sync"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// The limits of src/arguments.h, which plan meets by cutting pieces.
const (
	maxCols   = 1 << 29
	maxExtent = 1 << 31 // of a piece's slots, and of its bytes
	// HIP counts a grid's threads in 32 bits.
	maxTiles = 1 << 23
)

// Job is one checked request to encode or decode. Its addresses are the device's.
type Job struct {
	Spec      format.Spec
	Decode    bool
	Bytes     uintptr // The encoded side.
	Values    uintptr // The tensor, aligned for DType.
	DType     format.DType
	Factor    float32 // Multiplies the decoded sum, or the residual.
	Terms     int     // At least 1.
	TermBytes int
	Add       bool
	Key       uint64  // For format.Draw.
	Residual  uintptr // 0 without error feedback.

	// Offsets, if not nil, is where each piece's bytes start in each term.
	Offsets []int

	// Saturate clamps finite decoded values to DType's range, after Factor and before Add.
	Saturate bool

	// With Sum.Terms > 0, an encoding reads Summands and not Values. They are the
	// terms, SummandBytes apart unless that is 0, and each is the pieces back to back,
	// unless SummandOffsets says where in a term each piece starts.
	Sum            format.Sum
	Summands       uintptr
	SummandBytes   int
	SummandOffsets []int
	Scratch        uintptr // ScratchBytes of memory, aligned for float32.

	Multiprocessors int // Of the device.
}

// A Launcher enqueues a kernel of a module. It keeps no parameter.
type Launcher interface {
	Launch(stream uintptr, m Module, k Kernel, blocks, bands int, parameter unsafe.Pointer) error
}

// plan gathers pieces into launches.
type plan struct {
	Job
	launcher Launcher
	stream   uintptr
	err      error

	kernel                Kernel
	arguments             arguments
	tiles                 int
	longRows              bool
	nextByte, nextSummand int
	packed                []format.Piece // Kept for its room.
}

var plans = sync.Pool{New: func() any { return new(plan) }}

// Run carries out the call on pieces that have passed format's Check, with one
// launch for every 80 of them: 79 of a rotated codec, and 64 where it encodes sums.
func (c Job) Run(l Launcher, stream uintptr, pieces []format.Piece) error {
	group := c.Spec.Group()
	for i, piece := range pieces {
		if group == 0 && piece.Cols > maxCols && !piece.Empty() {
			return fmt.Errorf("piece %d has rows of %d values, and one scale covers at most %d on a GPU", i, piece.Cols, maxCols)
		}
	}
	p := plans.Get().(*plan)
	defer plans.Put(p)
	p.launcher, p.stream, p.err = l, stream, nil
	var snap format.Snap
	switch {
	case c.sums() && !fuses(c.Spec, c.Sum.Spec):
		p.addIntoScratch(&c, pieces)
		c.Sum, c.DType = format.Sum{Terms: 1, Factor: 1}, format.Float32
		c.Summands, c.SummandBytes, c.SummandOffsets = c.Scratch, 0, nil
	case c.sums():
		snap = c.Sum.Overflow()
	case c.Saturate && c.DType != format.Float32:
		snap = c.DType.Saturation()
	}
	if group == 0 && !c.sums() {
		c.Spec = rowsAsGroups(c.Spec, pieces)
	}
	p.Job = c
	p.run(pieces, snap)
	return p.err
}

// rowsAsGroups replaces one scale a row by the group that gives the same bytes,
// if there is one. Groups lie evenly, which is quicker.
func rowsAsGroups(s format.Spec, pieces []format.Piece) format.Spec {
	cols := 0
	for _, piece := range pieces {
		if piece.Empty() {
			continue
		}
		if cols != 0 && cols != piece.Cols {
			return s
		}
		cols = piece.Cols
	}
	return s.ForRows(cols)
}

// run launches the plan's Job with one kernel.
func (p *plan) run(pieces []format.Piece, snap format.Snap) {
	p.kernel, p.nextByte, p.nextSummand = p.choose(pieces), 0, 0
	a := &p.arguments
	a.values, a.bytes, a.residual = uint64(p.Values), uint64(p.Bytes), uint64(p.Residual)
	a.terms, a.termBytes = uint32(p.Terms), uint64(p.TermBytes)
	a.dtype, a.packed, a.factor, a.add = uint16(p.DType), 0, p.Factor, p.Add
	a.verbatim = p.DType == format.Float32 && p.Factor == 1 && p.Residual == 0 && !p.Add && p.Terms == 1
	a.option = options(p.Spec, p.DType, p.Key)
	a.snapLow, a.snapTo = snap.Low, snap.To
	a.groupShift = 31
	if group := p.Spec.Group(); group > 1 {
		a.groupShift = uint32(bits.TrailingZeros(uint(group)))
	}
	a.groupMask = 1<<a.groupShift - 1
	if p.rotated() {
		a.setRotation(p.Spec.Kind().Rotation())
	}
	if p.sums() {
		p.describeSum(pieces)
	}

	for i, piece := range pieces {
		if p.Offsets != nil {
			p.nextByte = p.Offsets[i]
		}
		if p.SummandOffsets != nil {
			p.nextSummand = p.SummandOffsets[i]
		}
		if !piece.Empty() {
			p.cut(piece)
		}
	}
	p.flush()
}

// cut adds a piece, in parts if it is too large or would be slower whole.
func (p *plan) cut(piece format.Piece) {
	group := p.Spec.Group()
	if group > 0 && piece.Stride == piece.Cols && piece.Cols%group == 0 { // The kernels are quickest in a long row.
		piece = format.Piece{Offset: piece.Offset, Rows: 1, Cols: piece.Rows * piece.Cols}
	}
	if piece.Rows > 1 && piece.Stride <= maxCols {
		// No row has more slots than 2*Cols or than its bytes, and a summand may be float32.
		// The 16 keeps narrow rotated rows, 32 to a tile, within maxTiles, and their bytes below maxExtent.
		most := max(maxExtent/max(4*piece.Cols, p.Spec.Size(1, piece.Cols), 16), 1)
		for row := 0; row < piece.Rows; row += most {
			p.add(piece.Offset+row*piece.Stride, min(most, piece.Rows-row), piece.Cols, piece.Stride)
		}
		return
	}
	// A few last values would deny a whole row its wide accesses.
	const longRow, everyGroup = 1 << 18, 4096
	for row := range piece.Rows {
		offset := piece.Offset + row*piece.Stride
		for left := piece.Cols; left > 0; {
			n := min(left, maxCols)
			if even := n &^ (everyGroup - 1); group != 0 && n > longRow && p.vector(offset, even, 0) > p.vector(offset, n, 0) {
				n = even
			}
			p.add(offset, 1, n, 0)
			offset, left = offset+n, left-n
		}
	}
}

// vector is how many values one access to the tensor may move.
func (p *plan) vector(offset, cols, stride int) int {
	size := p.DType.Size()
	// Each access starts at a multiple of the lowest bit in here, in values.
	starts := (int(p.Values)/size + offset) | cols | stride
	if p.sums() {
		starts = cols | stride
	}
	if p.sums() && !fuses(p.Spec, p.Sum.Spec) {
		starts |= (int(p.Summands) + p.nextSummand) / 4
	}
	if p.Residual != 0 {
		starts |= int(p.Residual)/4 + offset
	}
	switch {
	case starts%8 == 0 && size == 2:
		return 8
	case starts%4 == 0:
		return 4
	}
	return 1
}

// alignedBytes reports whether each four values of the next piece, and each
// scale, can be loaded at once. That is never so in MX4, and the rotated decoders do not ask.
func (p *plan) alignedBytes(rowBytes int) bool {
	starts := (int(p.Bytes) + p.nextByte) | rowBytes
	return p.Spec.Kind() != format.MX4 && !p.rotated() && starts%(p.Spec.GroupBytes(4)-p.Spec.GroupBytes(0)) == 0
}

// slots lays out a row: how many slots it has, and how many a block takes.
func (p *plan) slots(cols int) (row, tile int) {
	if p.rotated() { // These count groups.
		row, short := format.RotatedGroups(cols)
		tile = rotatedTileGroups
		// The kernels without options pack short groups closer, if there are no whole ones.
		if row == 0 && (p.kernel == encode || p.kernel == decode || p.kernel == decodeWide) {
			tile *= format.RotatedGroup / short[0]
		}
		return row + min(short[0], 1) + min(short[1], 1), tile
	}
	group, values, tile := p.Spec.Group(), kernels[p.kernel].values, p.kernel.tileSlots()
	if p.Decode && p.Terms == 1 {
		return ceilDiv(cols, values), tile
	}
	if p.Decode || group > 0 {
		return roundUp(cols, max(group, values)) / values, tile
	}
	// Lanes find a row's maximum among a power of two of them, or in runs of 32.
	if row = ceilDiv(cols, 8); row < 32 {
		row = 1 << bits.Len(uint(row-1))
	} else {
		row = roundUp(row, 32)
	}
	return row, tile / row * row
}

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

func (p *plan) rotated() bool { return p.Spec.Kind().Rotated() }

// mostPieces is how many a launch has room for.
func (p *plan) mostPieces() uint32 {
	switch {
	case p.sums():
		return maxSummedPieces
	case p.rotated():
		return maxPieces - 1
	}
	return maxPieces
}

func (p *plan) add(offset, rows, cols, stride int) {
	rowSlots, tile := p.slots(cols)
	tiles := rows
	if tile > 0 {
		tiles = ceilDiv(rows*rowSlots, tile)
	}
	a := &p.arguments
	if a.count == p.mostPieces() || p.tiles+tiles > maxTiles {
		p.flush()
	}
	rowBytes := p.Spec.Size(1, cols)
	a.pieces[a.count] = piece{
		firstValue: uint64(offset), firstByte: uint64(p.nextByte),
		blocks: uint32(tiles), slots: uint32(rows * rowSlots),
		stride: uint32(stride), cols: uint32(cols),
		rowBytes: uint32(rowBytes), rowSlots: uint32(rowSlots),
		reciprocal: (1<<32 - 1) / uint32(rowSlots),
		tileSlots:  uint16(tile),
		vector:     uint8(p.vector(offset, cols, stride)), alignedBytes: p.alignedBytes(rowBytes),
	}
	if p.sums() {
		a.summands().firstByte[a.count] = uint64(p.nextSummand)
		p.nextSummand += p.Sum.Spec.Size(rows, cols)
	}
	a.count++
	p.tiles += tiles
	p.nextByte += rows * rowBytes
	p.longRows = p.longRows || tile == 0
}

func (p *plan) flush() {
	if p.tiles > 0 && p.err == nil {
		k := p.kernel
		if p.longRows {
			k = p.longRowEncoder()
		}
		blocks, bands := p.grid()
		p.err = p.launcher.Launch(p.stream, ModuleOf(p.Spec), k, blocks, bands, unsafe.Pointer(&p.arguments))
	}
	p.arguments.count, p.tiles, p.longRows = 0, 0, false
}
