//go:build linux || darwin

// Command ggml times mx4:32 beside the MXFP4 of an installed ggml, on one
// thread and the same values. Both take 17 bytes for 32 values, in different layouts.
//
//	micromamba create -p /tmp/llama -c conda-forge 'llama.cpp=*=cpu*'
//	go run ./benchmarks/ggml /tmp/llama/lib/libggml-base.so
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"runtime"

	"github.com/ebitengine/purego"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/tool/codecbench"
)

func main() {
	log.SetFlags(0)
	values := flag.Int("values", 1<<26, "float32 values, a multiple of 32")
	flag.Parse()
	if flag.NArg() != 1 || *values <= 0 || *values%32 != 0 {
		log.Fatal("usage: ggml [-values MULTIPLE-OF-32] PATH-OF-libggml-base")
	}
	if err := compare(flag.Arg(0), *values); err != nil {
		log.Fatal(err)
	}
}

func compare(path string, n int) error {
	kernel, err := compress.Kernel()
	if err != nil {
		return err
	}
	library, err := purego.Dlopen(path, purego.RTLD_NOW)
	if err != nil {
		return err
	}
	var (
		version    func() string
		quantize   func(src []float32, dst []byte, rows, cols int64, weights *float32) uintptr
		dequantize func(src []byte, dst []float32, n int64)
	)
	for name, function := range map[string]any{
		"ggml_version": &version, "quantize_mxfp4": &quantize, "dequantize_row_mxfp4": &dequantize,
	} {
		address, err := purego.Dlsym(library, name)
		if err != nil {
			return err
		}
		purego.RegisterFunc(function, address)
	}

	runtime.GOMAXPROCS(1)
	codec, src := compress.MustParse("mx4:32"), sample.Gaussian(n)
	ours, theirs := make([]byte, codec.Size(1, n)), make([]byte, codec.Size(1, n))
	ourValues, theirValues, copied := make([]float32, n), make([]float32, n), make([]float32, n)
	seconds, err := codecbench.Fastest(context.Background(),
		func() error { return codec.Encode(ours, src) },
		func() error { return codec.Decode(ourValues, ours) },
		func() error {
			if quantize(src, theirs, 1, int64(n), nil) != uintptr(len(theirs)) {
				return errors.New("ggml's MXFP4 is not 17 bytes for 32 values")
			}
			return nil
		},
		func() error { dequantize(theirs, theirValues, int64(n)); return nil },
		func() error { copy(copied, src); return nil })
	if err != nil {
		return err
	}
	gb := 4 * float64(n) / 1e9
	const row = "%-24s encode %6.2f GB/s  decode %6.2f GB/s  error %.4f\n"
	fmt.Printf("%d values, copy %.2f GB/s\n", n, gb/seconds[4])
	fmt.Printf(row, "mx4:32, "+kernel, gb/seconds[0], gb/seconds[1], sample.RelError(ourValues, src))
	fmt.Printf(row, "mxfp4, ggml "+version(), gb/seconds[2], gb/seconds[3], sample.RelError(theirValues, src))
	fmt.Printf("mx4:32 encodes %.1f times as fast, and decodes %.1f times as fast\n", seconds[2]/seconds[0], seconds[3]/seconds[1])
	return nil
}
