package bases

import (
	"encoding/binary"
	"math/bits"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// sample is the high 16 bits of some of a shard's values.
type sample [64]uint16

// farthest is the distance beyond which a base is taken for another tensor's. A step of
// training moves a value by under 3 bits, and unrelated values differ by about 12.
const farthest = 6 * len(sample{})

func sampleOf(values []byte, t format.DType) (s sample) {
	count := len(values) / t.Size()
	for i := 0; i < len(s) && count > 0; i++ {
		// Multiples of the golden ratio spread over the rows and the columns of any matrix.
		index, _ := bits.Mul64(uint64(i+1)*0x9E3779B97F4A7C15, uint64(count))
		s[i] = binary.LittleEndian.Uint16(values[(int(index)+1)*t.Size()-2:])
	}
	return s
}

// distance adds up the bits by which the values differ, and may stop once that reaches a limit.
func (s *sample) distance(other *sample, limit int) (sum int) {
	for i := 0; i < len(s) && sum < limit; i++ {
		sum += bits.Len16(max(s[i], other[i]) - min(s[i], other[i]))
	}
	return sum
}
