package gpukernel

import (
	"math"
	"slices"
	"sync"
	"unsafe"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// These mirror the structures in src/delta, which describes their fields.

const maxDeltaMessages = 88

type deltaMessage struct {
	values, base, bytes      uint64
	count, based, room, rank uint32
}

type deltaEncoding struct {
	message                              deltaMessage
	scratch                              uint64
	planes, exponentShift, gatheredTiles uint32
}

type deltaDecoding struct {
	list                 [maxDeltaMessages]deltaMessage
	verdict              uint64
	exponentShift, count uint32
	ends                 [maxDeltaMessages]uint32
}

type deltaCopying struct {
	list  [MaxCopies]Copy
	count uint32
	ends  [MaxCopies]uint32
}

type deltaAssertion struct {
	verdict    uint64
	beforeRank [32]byte
	afterRank  [2][160]byte
}

// deltaArguments is pooled, because what the driver is given must lie on the heap.
type deltaArguments struct {
	encoding  deltaEncoding
	decoding  deltaDecoding
	copying   deltaCopying
	assertion deltaAssertion
}

var deltaPool = sync.Pool{New: func() any {
	a := new(deltaArguments)
	copy(a.assertion.beforeRank[:], "mxcomm: what rank ")
	for i, cause := range []error{delta.ErrChecksum, delta.ErrDamaged} {
		text := &a.assertion.afterRank[i]
		copy(text[:len(text)-1], " sent does not decode: "+cause.Error())
	}
	return a
}}

const (
	// Each block of deltaGather adds up all earlier lengths, so a multiprocessor gets no more than it holds at once.
	gatherBlocks = 12
	// A thread of deltaCopy moves four lines of 16 bytes, or more if HIP could not count the grid's threads.
	copyBlockBytes, maxCopyBlocks = 4 * 16 * Threads, maxTiles / MaxCopies
)

func (m DeltaMessage) argument() deltaMessage {
	return deltaMessage{
		uint64(m.Values), uint64(m.Base), uint64(m.Bytes),
		uint32(m.Count), uint32(m.Based), uint32(min(m.Room, math.MaxUint32)), uint32(m.Rank),
	}
}

// deltaKernels returns the kernels for a type, and the bit at which its planes' exponents start.
func deltaKernels(t format.DType) (encoder, decoder Kernel, exponentShift uint32) {
	switch t {
	case format.Float32:
		return deltaEncode32, deltaDecode32, 7
	case format.Float16:
		return deltaEncode16, deltaDecode16, 10
	}
	return deltaEncode16, deltaDecode16, 7
}

// EncodeDelta encodes a checked message, with two launches.
func EncodeDelta(l Launcher, stream uintptr, t format.DType, m DeltaMessage, scratch uintptr, multiprocessors int) error {
	a := deltaPool.Get().(*deltaArguments)
	defer deltaPool.Put(a)
	encoder, _, shift := deltaKernels(t)
	// A message without values still needs its head.
	tiles := max(ceilDiv(m.Count, delta.TileValues), 1)
	gathered := ceilDiv(tiles, gatherBlocks*max(multiprocessors, 1))
	a.encoding = deltaEncoding{m.argument(), uint64(scratch), uint32(t.Size() / 2), shift, uint32(gathered)}
	if m.Count > 0 {
		if err := l.Launch(stream, Delta, encoder, tiles, 1, unsafe.Pointer(&a.encoding)); err != nil {
			return err
		}
	}
	return l.Launch(stream, Delta, deltaGather, ceilDiv(tiles, gathered), 1, unsafe.Pointer(&a.encoding))
}

// DecodeDelta decodes checked messages, with one launch for every 88.
func DecodeDelta(l Launcher, stream uintptr, t format.DType, list []DeltaMessage, verdict uintptr) error {
	pooled := deltaPool.Get().(*deltaArguments)
	defer deltaPool.Put(pooled)
	a := &pooled.decoding
	_, decoder, shift := deltaKernels(t)
	for batch := range slices.Chunk(list, maxDeltaMessages) {
		a.verdict, a.exponentShift, a.count = uint64(verdict), shift, uint32(len(batch))
		blocks := 0
		for i, m := range batch {
			blocks += max(ceilDiv(m.Count, delta.TileValues), 1)
			a.list[i], a.ends[i] = m.argument(), uint32(blocks)
		}
		if err := l.Launch(stream, Delta, decoder, blocks, 1, unsafe.Pointer(a)); err != nil {
			return err
		}
	}
	return nil
}

// AssertDelta launches the kernel that fails the stream if the verdict refuses a message.
func AssertDelta(l Launcher, stream, verdict uintptr) error {
	a := deltaPool.Get().(*deltaArguments)
	defer deltaPool.Put(a)
	a.assertion.verdict = uint64(verdict)
	return l.Launch(stream, Delta, deltaAssert, 1, 1, unsafe.Pointer(&a.assertion))
}

// RunCopies makes checked copies with the module Delta, with one launch for every MaxCopies.
func RunCopies(l Launcher, stream uintptr, list []Copy) error {
	pooled := deltaPool.Get().(*deltaArguments)
	defer deltaPool.Put(pooled)
	a := &pooled.copying
	for batch := range slices.Chunk(list, MaxCopies) {
		a.count = uint32(copy(a.list[:], batch))
		blocks := 0
		for i, c := range batch {
			blocks += int(min(c.Bytes/copyBlockBytes+1, maxCopyBlocks))
			a.ends[i] = uint32(blocks)
		}
		if err := l.Launch(stream, Delta, deltaCopy, blocks, 1, unsafe.Pointer(a)); err != nil {
			return err
		}
	}
	return nil
}
