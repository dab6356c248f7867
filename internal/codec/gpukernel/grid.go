package gpukernel

import (
	"math/bits"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Threads is the number of threads in a block, as in src/base.h.
const Threads = 128

// rotatedTileGroups is how many whole rotated groups a block holds, four lanes to each.
const rotatedTileGroups = Threads / 4

// These were tuned on an H200. The first three are for each multiprocessor.
const (
	// A block decodes one more tile for every this many in the launch.
	tilesPerRound = 32
	// Smaller bands have more idle blocks, and larger ones leave the cache.
	bandBlocks = 8
	wovenLanes = 256
	// Pieces that share no lines go fastest one after another.
	widestBand = 1 << 15
	// On average. Wider pieces share too few lines for weaving to pay.
	maxWovenCols = 1024
)

// A block encodes up to so many rotated tiles, whose bytes must fit the stage of src/rotated/encode.h.
const maxRotatedRounds, rotatedStageBytes = 12, 26 << 10

// These were tuned on an H100. A sum is shared among as many blocks as a
// multiprocessor holds, because each fetches its next tile while it adds one.
const sumBlocks, maxSumRounds = 8, 4

const maxBands = 1<<16 - 1

// grid shares the pieces' tiles out among blocks and bands, as src/arguments.h describes.
func (p *plan) grid() (blocks, bands int) {
	a := &p.arguments
	pieces := a.pieces[:a.count]
	a.rounds, a.wovenRows = uint16(p.rounds()), 0
	if (p.kernel == decode || p.kernel == decodeAdd) && !p.rotated() {
		if blocks, bands, ok := a.weave(wovenLanes * p.Multiprocessors); ok {
			return blocks, bands
		}
	}
	total, band := 0, widestBand
	for i := range pieces {
		piece := &pieces[i]
		piece.blocks = (piece.blocks-1)/uint32(a.rounds) + 1
		total += int(piece.blocks)
		if piece.stride > piece.cols {
			band = min(bandBlocks*p.Multiprocessors, widestBand)
		}
	}
	a.bandShift = uint32(bits.Len(uint((total - 1) / max(band, 2*ceilDiv(total, maxBands)))))
	for i, piece := range pieces {
		a.starts[i] = uint16(blocks)
		blocks += int((piece.blocks-1)>>a.bandShift) + 1
	}
	return blocks, 1 << a.bandShift
}

// rounds is how many tiles a block takes. In decoding, more of them save instructions and
// scatter the stores, which pays where instructions are the limit.
func (p *plan) rounds() int {
	if p.rotated() {
		return p.rotatedRounds()
	}
	switch p.kernel {
	case encode, encodeGeneral, decodeWide:
		return 1
	case sumEncode, sumEncode16, sumEncode32, sumDecode:
		return min(ceilDiv(p.tiles, sumBlocks*p.Multiprocessors), maxSumRounds)
	}
	most := 2
	for _, piece := range p.arguments.pieces[:p.arguments.count] {
		if piece.vector == 1 {
			most = 4
		}
	}
	if p.DType != format.Float32 {
		most = 8
	}
	return min(max(p.tiles/(tilesPerRound*p.Multiprocessors), 1), most)
}

// rotatedRounds is more than 1 only where whole groups of bfloat16 values are encoded.
func (p *plan) rotatedRounds() int {
	if p.kernel != encode || p.DType != format.BFloat16 {
		return 1
	}
	for _, piece := range p.arguments.pieces[:p.arguments.count] {
		// A block takes only one tile of short groups. The end that cut takes off a long row is no more.
		if piece.blocks > 1 && (piece.tileSlots != rotatedTileGroups || piece.vector != 8) {
			return 1
		}
	}
	fit := rotatedStageBytes / (rotatedTileGroups * p.Spec.GroupBytes(format.RotatedGroup))
	return min(max(p.tiles/(tilesPerRound*p.Multiprocessors), 1), maxRotatedRounds, fit)
}

// weave joins the pieces into one wide row, if they are narrow and lie side by
// side. A band then has about that many lanes.
func (a *arguments) weave(lanes int) (blocks, bands int, ok bool) {
	pieces := a.pieces[:a.count]
	first := pieces[0]
	rows, slots := first.slots/first.rowSlots, 0
	for i, p := range pieces {
		apart := max(p.firstValue, first.firstValue) - min(p.firstValue, first.firstValue)
		if p.slots/p.rowSlots != rows || p.stride != first.stride || apart >= uint64(first.stride) {
			return 0, 0, false
		}
		a.starts[i] = uint16(slots)
		slots += int(p.rowSlots)
		first.vector, first.alignedBytes = min(first.vector, p.vector), first.alignedBytes && p.alignedBytes
	}
	if len(pieces) == 1 || 4*slots > maxWovenCols*len(pieces) {
		return 0, 0, false
	}
	// The lanes of a wave, which now span pieces, must take the same path.
	for i := range pieces {
		pieces[i].vector, pieces[i].alignedBytes = first.vector, first.alignedBytes
	}
	turns := ceilDiv(int(rows), kernels[decode].depth*int(a.rounds))
	step := min(max(ceilDiv(lanes, slots), ceilDiv(turns, maxBands)), turns, 1<<16-1)
	a.wovenRows, a.wovenSlots, a.wovenStep = rows, uint16(slots), uint16(step)
	return ceilDiv(step*slots, Threads), ceilDiv(turns, step), true
}

func ceilDiv(n, d int) int { return (n + d - 1) / d }
