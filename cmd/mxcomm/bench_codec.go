package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/tool/codecbench"
)

// codecBenchDevices holds what times one codec, for each value of --device.
var codecBenchDevices = map[string]func(context.Context, compress.Codec, codecbench.Shape) (codecbench.Result, error){
	"cpu": codecbench.CPU,
}

type benchCodecFlags struct {
	codecs        []string
	device, dtype string
	shape         codecbench.Shape
	json          bool
}

func init() {
	var f benchCodecFlags
	cmd := &cobra.Command{
		Use:   "codec",
		Short: "Time encoding and decoding beside a copy",
		Long: `Time encoding and decoding beside a copy of the same Gaussian tensor, on one
CPU thread or one GPU. Speeds are GB/s of the tensor's bytes. Codecs with one
scale a row get rows of 256, unless --width is set.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context(), cmd.OutOrStdout()) },
	}
	cmd.Flags().StringSliceVar(&f.codecs, "codec", []string{
		"mx4:8", "mx4:16", "mx4:32", "mx4:16:stochastic", "rot2", "rot3", "rot4", "rot5", "rot6", "rot8",
		"e4m3fn:32", "e4m3fn:row", "e5m2:32",
		"e4m3fnuz:32", "e5m2fnuz:32", "int8:32", "bf16", "fp16", "none",
	}, "codecs to time")
	cmd.Flags().IntVar(&f.shape.Values, "values", 1<<26, "values in the tensor")
	cmd.Flags().IntVar(&f.shape.Width, "width", 0, "cut the tensor's columns into four strided pieces of this width")
	cmd.Flags().StringVar(&f.dtype, "dtype", "float32", "type of the tensor: float32, bfloat16 or float16")
	cmd.Flags().StringVar(&f.device, "device", "cpu", "where the tensor is: cpu, cuda or hip")
	cmd.Flags().BoolVar(&f.json, "json", false, "print one JSON value")
	benchCmd.AddCommand(cmd)
}

func (f *benchCodecFlags) run(ctx context.Context, out io.Writer) error {
	measure, ok := codecBenchDevices[strings.ToLower(strings.TrimSpace(f.device))]
	if !ok {
		return fmt.Errorf("--device %q is not one of %v", f.device, slices.Sorted(maps.Keys(codecBenchDevices)))
	}
	dtypes := []compress.DType{compress.Float32, compress.BFloat16, compress.Float16}
	i := slices.IndexFunc(dtypes, func(t compress.DType) bool {
		return strings.EqualFold(t.String(), strings.TrimSpace(f.dtype))
	})
	if i < 0 {
		return fmt.Errorf("--dtype %q is not one of %v", f.dtype, dtypes)
	}
	f.shape.DType = dtypes[i]
	if len(f.codecs) == 0 {
		f.codecs = []string{""} // Parse then lists the valid names.
	}
	var err error
	codecs := make([]compress.Codec, len(f.codecs))
	for i, name := range f.codecs {
		if codecs[i], err = compress.Parse(name); err != nil {
			return err
		}
	}
	results := make([]codecbench.Result, len(codecs))
	for i, c := range codecs {
		if results[i], err = measure(ctx, c, f.shape); err != nil {
			return err
		}
	}
	if f.json {
		return printJSON(out, results)
	}
	return printTable(out, func(table *bytes.Buffer) {
		fmt.Fprintln(table, "codec\tkernel\tvalues\tcopy GB/s\tencode GB/s\tof copy\tdecode GB/s\tof copy\terror")
		for _, r := range results {
			fmt.Fprintf(table, "%s\t%s\t%d\t%.1f\t%.1f\t%.2f\t%.1f\t%.2f\t%.4f\n", r.Codec, r.Kernel, r.Values,
				r.CopyGBps, r.EncodeGBps, r.EncodeGBps/r.CopyGBps, r.DecodeGBps, r.DecodeGBps/r.CopyGBps, r.RelError)
		}
	})
}
