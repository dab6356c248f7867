//go:build unix

package delta

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

// FuzzDecode holds the kernel to the reference's verdict on any bytes. Few of those have
// sound lengths, so each is also tried as the body of a block, whose lengths are made to fit.
func FuzzDecode(f *testing.F) {
	inputs := func(kind, seed uint8, count uint16) (before, after []byte) {
		return mixed(rand.New(rand.NewPCG(uint64(seed), 13)), int(count)%(TileValues+2000), dtypes[int(kind)%len(dtypes)])
	}
	for seed := range uint8(36) {
		count := []uint16{1, 200, 1024, 1024, 1500, TileValues + 3}[seed/6]
		before, after := inputs(seed, seed, count)
		message := encoded(before, after, dtypes[int(seed)%len(dtypes)])
		f.Add(seed, seed, count, message)
		f.Add(seed, seed, count, message[Unchanged(int(count)):])
	}
	ch := newChecker(f)
	f.Fuzz(func(t *testing.T, kind, seed uint8, count uint16, data []byte) {
		dtype := dtypes[int(kind)%len(dtypes)]
		before, _ := inputs(kind, seed, count)
		_, _ = ch.decode(t, before, data[:min(len(data), arenaBytes/2)], len(before), dtype, int(seed))

		if len(data) < 4 {
			return
		}
		data = bytes.Clone(data[:min(len(data)&^3, 4+blockBytes)])
		le.PutUint16(data[2:], uint16(len(data)/4-1))
		var got [2]block
		var ok [2]bool
		for i, c := range ch.coders[dtype] {
			copy(got[i].bytes(), before)
			_, ok[i] = c.kernel.decode(&got[i], ch.message.hold(data, 1), blockValues, exponentShift(dtype))
		}
		if ok[0] != ok[1] || ok[0] && got[0] != got[1] {
			t.Errorf("the kernel and the reference differ on a block, which they accept: %v", ok)
		}
	})
}

// FuzzRoundTrip repeats a base and the steps from it, so that short inputs fill whole blocks.
func FuzzRoundTrip(f *testing.F) {
	for kind := range uint8(6) {
		before, _ := weights(37, dtypes[int(kind)%len(dtypes)], 0, uint64(kind))
		f.Add(kind, uint16(1500), before, []byte{1, 0, 0, 0, 0xFD, 0xFF, 40, 0})
		f.Add(kind, uint16(1024), before, append(make([]byte, 60), 0, 0x80))
		f.Add(kind, uint16(TileValues+1), []byte{}, randomBits(50, kind))
	}
	ch := newChecker(f)
	f.Fuzz(func(t *testing.T, kind uint8, count uint16, base, steps []byte) {
		dtype := dtypes[int(kind)%len(dtypes)]
		size := int(count) % (TileValues + 2000) * dtype.Size()
		repeated := func(pattern []byte) []byte {
			if len(pattern) == 0 {
				return make([]byte, size)
			}
			return bytes.Repeat(pattern, ceilDiv(size, len(pattern)))[:size]
		}
		before, after := repeated(base), repeated(steps)
		for i := 0; i < size; i += 2 {
			le.PutUint16(after[i:], le.Uint16(before[i:])+le.Uint16(after[i:]))
		}
		if len(base) == 0 {
			before = nil
		}
		ch.encode(t, before, after, dtype, int(kind))
	})
}
