package main

import (
	"bufio"
	"encoding/binary"
	"encoding/gob"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/mxcomm/mxcomm/internal/tool/launch"
	"github.com/mxcomm/mxcomm/internal/tool/tensorfile"
	"github.com/mxcomm/mxcomm/internal/tool/trial"
)

// outputBlock is how many values of --output pass through a pipe at a time.
const outputBlock = 1 << 18

// runLocal starts the ranks, and puts together what each gives to sendResults.
func (f *runFlags) runLocal(cmd *cobra.Command) (err error) {
	if f.spec.Layout, err = trial.Split(f.local, f.rows, f.cols, f.batch, f.dims); err != nil {
		return err
	}
	if err := checkMemory(4 * float64(f.rows) * float64(f.cols)); err != nil {
		return err
	}
	var output *tensorfile.Writer
	if f.output != "" {
		if output, err = tensorfile.Create(f.output, []int{f.rows, f.cols}, f.input); err != nil {
			return err
		}
		defer output.Abort()
	}
	results := make([]trial.Result, f.local)
	err = f.launch(cmd, func(rank int, pipe io.Reader) error {
		r := bufio.NewReader(pipe) // gob then reads no further than its value
		if err := gob.NewDecoder(r).Decode(&results[rank]); err != nil || output == nil {
			return err
		}
		batch := f.spec.Layout.Batch
		return copyValues(output, r, trial.Sum(batch[:rank])*f.cols, batch[rank]*f.cols)
	})
	if err != nil {
		return err
	}
	if err := f.report(cmd.OutOrStdout(), trial.Merge(results), nil); err != nil || output == nil {
		return err
	}
	return output.Commit()
}

func (f *runFlags) sendResults(result trial.Result, out []float32) error {
	pipe := launch.Results()
	defer pipe.Close()
	if err := gob.NewEncoder(pipe).Encode(result); err != nil || f.output == "" {
		return err
	}
	for block := range slices.Chunk(out, outputBlock) {
		if err := binary.Write(pipe, binary.LittleEndian, block); err != nil {
			return err
		}
	}
	return nil
}

func copyValues(dst *tensorfile.Writer, src io.Reader, offset, count int) error {
	buffer := make([]float32, min(count, outputBlock))
	for done := 0; done < count; done += len(buffer) {
		block := buffer[:min(len(buffer), count-done)]
		if err := binary.Read(src, binary.LittleEndian, block); err != nil {
			return err
		}
		if err := dst.WriteAt(block, int64(offset+done)); err != nil {
			return err
		}
	}
	return nil
}
