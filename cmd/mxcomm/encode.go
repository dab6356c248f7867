package main

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/atomicfile"
	"github.com/mxcomm/mxcomm/internal/codec/stream"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
)

type encodeFlags struct{ codec, tensor string }

func init() {
	var f encodeFlags
	cmd := &cobra.Command{
		Use:   "encode --codec CODEC IN OUT",
		Short: "Encode a tensor file to bare codec bytes",
		Long: `Encode a tensor, flattened in C order, as one row. IN is .npy, .npz,
.safetensors, model.safetensors.index.json, or raw little-endian float32 named
.f32. OUT gets the codec's bytes and no header, and is written whole or not at
all.`,
		Example: "  mxcomm encode --codec mx4:8 embeddings.npy embeddings.mx4",
		Args:    cobra.ExactArgs(2),
		RunE:    func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0], args[1]) },
	}
	cmd.Flags().StringVar(&f.codec, "codec", "", "codec, such as mx4:8 or e4m3fn:128 (required)")
	cmd.Flags().StringVar(&f.tensor, "tensor", "", "name of the tensor, in a file with several")
	cobra.CheckErr(cmd.MarkFlagRequired("codec"))
	rootCmd.AddCommand(cmd)
}

func (f *encodeFlags) run(cmd *cobra.Command, in, out string) error {
	codec, err := compress.Parse(f.codec)
	if err != nil {
		return err
	}
	if hasTensorSuffix(out, codec) {
		return fmt.Errorf("cannot write %s: bare %v bytes are not what that suffix promises", out, codec)
	}
	file, err := tensorfile.Open(in)
	if err != nil {
		return err
	}
	defer file.Close()
	defer context.AfterFunc(cmd.Context(), func() { file.Close() })() // ends a long unpacking
	tensor, err := file.Pick(f.tensor)
	if err != nil {
		return err
	}
	output, err := atomicfile.Replace(out, file.Paths()...)
	if err != nil {
		return err
	}
	defer func() { _ = output.Cleanup() }()
	if err := stream.Encode(cmd.Context(), output, tensor, tensor.Len(), codec); err != nil {
		return cmp.Or(context.Cause(cmd.Context()), err)
	}
	if err := output.CloseAtomicallyReplace(); err != nil {
		return err
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "%s: %d values of %s %v in %d bytes of %v\n",
		out, tensor.Len(), tensor.DType, tensor.Shape, codec.Size(1, int(tensor.Len())), codec)
	return nil
}

// hasTensorSuffix reports whether a name promises something other than the
// codec's bytes, as when IN and OUT are swapped.
func hasTensorSuffix(path string, codec compress.Codec) bool {
	suffix := strings.ToLower(filepath.Ext(path))
	return slices.Contains([]string{".npy", ".npz", ".safetensors"}, suffix) || suffix == ".f32" && codec != compress.Codec{}
}
