package delta

import (
	"bytes"
	"os"
	"testing"
)

// For each type, testdata has a base, the values and their message. The first tile is
// unchanged, and the files leave it out: it repeats the bytes 0 to 250. The blocks of the
// second are unchanged, listed, coded, raw, and a short one, with escapes in those that can have them.
func TestGoldenBytes(t *testing.T) {
	for _, dtype := range dtypes {
		read := func(suffix string) []byte {
			data, err := os.ReadFile("testdata/" + dtype.String() + suffix)
			if err != nil {
				t.Fatal(err)
			}
			return data
		}
		first := make([]byte, TileValues*dtype.Size())
		for i := range first {
			first[i] = byte(i % 251)
		}
		before, after, want := append(bytes.Clone(first), read(".base")...), append(first, read(".values")...), read(".delta")

		kinds := map[string]bool{}
		for _, at := range headers(want) {
			switch {
			case le.Uint32(want[at:]) == 0:
				kinds["unchanged"] = true
			case want[at] == 0:
				kinds["coded"] = true
			case want[at] == rawBlock:
				kinds["raw"] = true
			default:
				kinds["listed"] = true
			}
		}
		if len(kinds) != 4 || le.Uint32(want[headBytes:]) != 0 {
			t.Errorf("%v: the message has only the blocks %v, or no unchanged tile", dtype, kinds)
		}

		for _, c := range bothCoders(dtype) {
			message, got := make([]byte, Bound(len(after)/dtype.Size(), dtype)), make([]byte, len(after))
			if !bytes.Equal(message[:c.encode(message, after, bytes.Clone(before))], want) {
				t.Errorf("%s encodes %v to other bytes", c.kernel.name(), dtype)
			}
			if err := c.decode(got, bytes.Clone(before), want); err != nil || !bytes.Equal(got, after) {
				t.Errorf("%s decodes %v to other values: %v", c.kernel.name(), dtype, err)
			}
		}
	}
}
