package gpucodec

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

// deltaTrial encodes, decodes and copies values on the device and on the CPU.
type deltaTrial struct {
	dtype        format.DType
	values, base []byte // The base may be shorter.
	skew         int    // The values lie so many bytes off alignment.
}

// selfTestDelta compares the kernels with the CPU on each type and each kind of block, aligned and not.
func (m *module) selfTestDelta(random *rand.Rand) error {
	const count = 2*delta.TileValues + 1029
	for i, dtype := range []format.DType{format.BFloat16, format.Float16, format.Float32} {
		base, values := changingValues(dtype, count, random)
		t := deltaTrial{dtype, values, base[:[...]int{count, 2 * delta.TileValues, count}[i]*dtype.Size()], 2 * i}
		if err := t.run(m, m.device.scratch, selfTestBytes, random); err != nil {
			return fmt.Errorf("the self-test of %s on %v failed, so this GPU or driver cannot be trusted with it: %w", delta.Name, dtype, err)
		}
	}
	return nil
}

// run uses size bytes of device memory from an address on. All buffers lie in
// noise, so that one comparison also finds bytes that should not have been written.
func (t deltaTrial) run(m *module, address uintptr, size int, random *rand.Rand) error {
	count, end := len(t.values)/t.dtype.Size(), 0
	place := func(size, skew int) region {
		r := region{end&^15 + 32 + skew, size}
		end = r.at + size
		return r
	}
	values, senderBase, message := place(len(t.values), t.skew), place(len(t.base), 0), place(delta.Bound(count, t.dtype), 0)
	decoded, receiverBase, copied := place(len(t.values), t.skew), place(len(t.base), 0), place(len(t.values), 5)
	verdict, scratch := place(gpukernel.DeltaVerdictBytes, 0), place(gpukernel.DeltaScratchBytes(count, t.dtype), 0)
	if size < end {
		return fmt.Errorf("the trial needs %d bytes, and has %d", end, size)
	}
	want := make([]byte, scratch.at)
	for i := 0; i < len(want); i += 8 {
		binary.LittleEndian.PutUint64(want[i:], random.Uint64())
	}
	copy(values.in(want), t.values)
	copy(senderBase.in(want), t.base)
	copy(receiverBase.in(want), t.base)
	clear(verdict.in(want))
	got := bytes.Clone(want)
	defer runtime.KeepAlive(got)

	// The CPU may use all of a message's room, and the device only its length.
	encoded := make([]byte, message.size)
	length := copy(message.in(want), encoded[:delta.Encode(encoded, t.values, senderBase.in(want), t.dtype)])
	copy(decoded.in(want), t.values)
	copy(receiverBase.in(want), t.values)
	copy(copied.in(want), t.values)

	at := func(r region) uintptr { return address + uintptr(r.at) }
	sent := gpukernel.DeltaMessage{
		Values: at(values), Base: at(senderBase), Bytes: at(message), Count: count, Based: len(t.base) / t.dtype.Size(), Room: length,
	}
	received := sent
	received.Values, received.Base = at(decoded), at(receiverBase)
	c, stream := m.device.context, m.device.stream
	if err := c.Upload(stream, address, got); err != nil {
		return err
	}
	err := errors.Join(
		gpukernel.EncodeDelta(m, uintptr(stream), t.dtype, sent, at(scratch), c.Multiprocessors),
		gpukernel.DecodeDelta(m, uintptr(stream), t.dtype, []gpukernel.DeltaMessage{received}, at(verdict)),
		gpukernel.RunCopies(m, uintptr(stream), []gpukernel.Copy{{To: uint64(at(copied)), From: uint64(at(values)), Bytes: uint64(values.size)}}),
		c.Download(stream, got, address), c.Synchronize(stream))
	if err != nil || bytes.Equal(got, want) {
		return err
	}
	i := 0
	for got[i] == want[i] {
		i++
	}
	return fmt.Errorf("the device gave %#02x where the CPU gives %#02x, at byte %d (the message starts at %d, decoded values at %d, their copy at %d)",
		got[i], want[i], i, message.at, decoded.at, copied.at)
}

// changingValues returns values before and after a change. Their blocks take turns at being unchanged,
// listed, nearly too many to list, coded and raw, with zeros, escapes and exponents at both ends of the range.
func changingValues(t format.DType, count int, random *rand.Rand) (before, after []byte) {
	const blockValues = 1024
	shift, exponents, planes := 7, 256, t.Size()/2
	if t == format.Float16 {
		shift, exponents = 10, 32
	}
	kinds := [...]struct{ changes, stepBits int }{{300, 2}, {8, 3}, {0, 0}, {1024, 16}, {96, 5}, {1024, 7}, {1, 16}, {700, 1}, {40, 9}}
	for turn := random.IntN(len(kinds)); count > 0; count, turn = count-blockValues, turn+1 {
		kind := kinds[turn%len(kinds)]
		top := [...]int{exponents / 2, exponents/2 + 3, 4, exponents - 1, random.IntN(exponents)}[random.IntN(5)]
		for range min(count, blockValues) * planes {
			old := uint16(random.Uint32())&^uint16((exponents-1)<<shift) | uint16(max(top-random.IntN(1+random.IntN(12)), 0)<<shift)
			step := 0
			if random.IntN(blockValues) < kind.changes {
				step = cmp.Or(random.IntN(1<<kind.stepBits)-1<<kind.stepBits/2, 1)
				if random.IntN(40) == 0 {
					step = random.IntN(1 << 16)
				}
			}
			before, after = binary.LittleEndian.AppendUint16(before, old), binary.LittleEndian.AppendUint16(after, old+uint16(step))
		}
	}
	return before, after
}
