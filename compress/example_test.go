package compress_test

import (
	"fmt"
	"log"

	"github.com/mxcomm/mxcomm/compress"
)

func Example() {
	codec := compress.MustParse("mx4:8")
	values := []float32{0.1, -0.4, 1.1, 2.4, -2.9, 3.6, 5.2, 0}

	data := make([]byte, codec.Size(1, len(values)))
	if err := codec.Encode(data, values); err != nil {
		log.Fatal(err)
	}
	if err := codec.Decode(values, data); err != nil {
		log.Fatal(err)
	}
	fmt.Println(len(data), "bytes:", values)
	// Output: 5 bytes: [0 -0.5 1 2 -3 4 6 0]
}

// Send the last two columns of a 2 x 3 matrix, and add half of them to the first two of another.
func ExampleCodec_DecodePieces() {
	codec := compress.MustParse("bf16")
	src := []float32{1, 2, 4, 8, 16, 32}
	dst := []float32{100, 100, 100, 200, 200, 200}

	data := make([]byte, codec.Size(2, 2))
	from := []compress.Piece{{Offset: 1, Rows: 2, Cols: 2, Stride: 3}}
	if err := codec.EncodePieces(data, compress.Float32s(src), from, compress.EncodeOptions{}); err != nil {
		log.Fatal(err)
	}
	to := []compress.Piece{{Offset: 0, Rows: 2, Cols: 2, Stride: 3}}
	if err := codec.DecodePieces(compress.Float32s(dst), data, to, compress.DecodeOptions{Factor: 0.5, Add: true}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(dst)
	// Output: [101 102 100 208 216 200]
}
