package gpu_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
)

// Encode the right half of a 2 x 16 matrix where it lies, on the default stream.
func Example() {
	device, err := gpu.Open("cuda", 0)
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()

	codec := compress.MustParse("mx4:8")
	pieces := []compress.Piece{{Offset: 8, Rows: 2, Cols: 8, Stride: 16}}
	matrix, _ := binary.Append(nil, binary.LittleEndian, []float32{8: 1, 9: -6, 31: 0.5})
	encoded := make([]byte, codec.Size(2, 8))

	memory, err := device.Alloc(len(matrix) + len(encoded))
	if err != nil {
		log.Fatal(err)
	}
	src := gpu.Buffer{Ptr: memory.Ptr, Len: len(matrix)}
	dst := gpu.Buffer{Ptr: memory.Ptr + uintptr(src.Len), Len: len(encoded)}

	err = errors.Join(
		device.Upload(0, src, matrix),
		device.Encode(0, codec, dst, gpu.Tensor{Ptr: src.Ptr, Len: 32}, pieces, gpu.EncodeOptions{}),
		device.Download(0, encoded, dst),
		device.Free(memory),
	)
	fmt.Printf("% x %v\n", encoded, err)
}
