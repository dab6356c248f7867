package tensorfile

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// The tensor holds every float16 pattern, so signalling NaNs are among them.
func TestReadBitsKeepsEveryBit(t *testing.T) {
	for mark, order := range map[string]binary.AppendByteOrder{"<": binary.LittleEndian, ">": binary.BigEndian} {
		for _, fortran := range []string{"False", "True"} {
			header := fmt.Sprintf("{'descr': '%sf2', 'fortran_order': %s, 'shape': (256, 256)}", mark, fortran)
			data := append(binary.LittleEndian.AppendUint16([]byte(npyMagic+"\x01\x00"), uint16(len(header))), header...)
			for i := range 1 << 16 {
				if fortran == "True" {
					i = i%256*256 + i/256
				}
				data = order.AppendUint16(data, uint16(i))
			}
			path := filepath.Join(t.TempDir(), "a.npy")
			if err := os.WriteFile(path, data, 0o600); err != nil {
				t.Fatal(err)
			}
			file, err := Open(path)
			if err != nil {
				t.Fatal(err)
			}
			defer file.Close()
			tensor, got := file.Tensors()[0], make([]byte, 2<<16-2)
			if err := tensor.ReadBitsAt(got, 1); err != nil {
				t.Fatal(err)
			}
			for i := range len(got) / 2 {
				if bits := binary.LittleEndian.Uint16(got[2*i:]); int(bits) != i+1 {
					t.Fatalf("%s: value %#x has the bits %#x", header, i+1, bits)
				}
			}
			if tensor.ReadBitsAt(got, 2) == nil || tensor.ReadBitsAt(got[:3], 0) == nil {
				t.Errorf("%s: a read beyond the end, or of half a value, is no error", header)
			}
		}
	}
}
