package delta

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// weights returns Gaussian weights before and after a step of about this rate. Their
// bits are those of bfloat16 or float32, and float16 takes the former as they are.
func weights(count int, t format.DType, rate float64, seed uint64) (before, after []byte) {
	random := rand.New(rand.NewPCG(seed, 1))
	put := func(memory []byte, x float64) []byte {
		if bits := math.Float32bits(float32(x)); t != format.Float32 {
			return le.AppendUint16(memory, uint16((bits+0x8000)>>16))
		}
		return le.AppendUint32(memory, math.Float32bits(float32(x)))
	}
	for range count {
		w := 0.028 * random.NormFloat64()
		before, after = put(before, w), put(after, w+0.25*rate*random.NormFloat64())
	}
	return before, after
}

func TestRoundTrip(t *testing.T) {
	for _, dtype := range []format.DType{format.BFloat16, format.Float16, format.Float32} {
		for _, count := range []int{0, 1, 1023, 1025, 3*TileValues + 77} {
			for _, rate := range []float64{0, 1e-6, 1e-4, 6e-4, 1} {
				before, after := weights(count, dtype, rate, 1)
				sender, receiver := bytes.Clone(before), bytes.Clone(before)
				message, got := make([]byte, Bound(count, dtype)), make([]byte, len(after))
				message = message[:Encode(message, after, sender, dtype)]
				if err := Decode(got, receiver, message, dtype); err != nil {
					t.Fatal(dtype, count, rate, err)
				}
				if !bytes.Equal(got, after) || !bytes.Equal(sender, after) || !bytes.Equal(receiver, after) {
					t.Fatal(dtype, count, rate, "the values or a base differ")
				}
			}
		}
	}
}
