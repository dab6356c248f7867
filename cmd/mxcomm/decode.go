package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/stream"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

type decodeFlags struct {
	codec string
	count int64
}

func init() {
	var f decodeFlags
	cmd := &cobra.Command{
		Use:   "decode --codec CODEC IN OUT",
		Short: "Decode bare codec bytes to a .npy or .f32 file",
		Long: `Decode what "mxcomm encode" wrote to a flat float32 tensor. OUT ends in .npy or
.f32, and is written whole or not at all.

Bare bytes record neither their codec nor their length. --count drops the zeros
that fill the last group, and checks that the file is of that size.`,
		Example: "  mxcomm decode --codec mx4:8 --count 1000 embeddings.mx4 decoded.npy",
		Args:    cobra.ExactArgs(2),
		RunE:    func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0], args[1]) },
	}
	cmd.Flags().StringVar(&f.codec, "codec", "", "codec that IN was encoded with (required)")
	cmd.Flags().Int64Var(&f.count, "count", 0, "number of values that were encoded (default: all, with the fill)")
	cobra.CheckErr(cmd.MarkFlagRequired("codec"))
	rootCmd.AddCommand(cmd)
}

func (f *decodeFlags) run(cmd *cobra.Command, in, out string) error {
	codec, err := compress.Parse(f.codec)
	if err != nil {
		return err
	}
	input, size, err := tensorfile.OpenBare(in)
	if err != nil {
		return err
	}
	defer input.Close()
	if hasTensorSuffix(in, codec) {
		return fmt.Errorf("%s is named as a tensor file, not as bare %v bytes", in, codec)
	}
	n, err := stream.Count(codec, size)
	if err != nil {
		return fmt.Errorf("%s: %w", in, err)
	}
	if cmd.Flags().Changed("count") {
		if f.count < 0 || f.count > n || int64(codec.Size(1, int(f.count))) != size {
			return fmt.Errorf("%s: --count is %d, but its %d bytes hold %d values of %v with the fill; it is truncated, or the count or codec is wrong",
				in, f.count, size, n, codec)
		}
		n = f.count
	}
	output, err := tensorfile.Create(out, []int{int(n)}, in)
	if err != nil {
		return err
	}
	defer output.Abort()
	if err := stream.Decode(cmd.Context(), output, input, n, codec); err != nil {
		return fmt.Errorf("%s: %w", in, err)
	}
	return output.Commit()
}
