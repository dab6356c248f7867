package tensorfile

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/mxcomm/mxcomm/internal/atomicfile"
)

// Writer writes a float32 tensor. Nothing is at its path until Commit.
type Writer struct {
	file  *atomicfile.File
	start int64 // of the values, in bytes
	len   int64
}

// Create starts a .npy or .f32 file of zeros, which may not be one of the inputs.
func Create(path string, shape []int, inputs ...string) (*Writer, error) {
	n, err := count(shape)
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w", path, err)
	}
	var header []byte
	switch strings.ToLower(filepath.Ext(path)) {
	case ".npy":
		header = npyHeader(shape)
	case ".f32":
	default:
		return nil, fmt.Errorf("cannot write %s: the name must end in .npy or .f32", path)
	}
	file, err := atomicfile.Replace(path, inputs...)
	if err != nil {
		return nil, err
	}
	w := &Writer{file: file, start: int64(len(header)), len: n}
	if _, err = file.Write(header); err == nil {
		err = file.Truncate(w.start + 4*n)
	}
	if err != nil {
		w.Abort()
		return nil, err
	}
	return w, nil
}

// WriteAt stores values from offset on, counted in C order. Calls may run
// concurrently.
func (w *Writer) WriteAt(values []float32, offset int64) error {
	if offset < 0 || offset > w.len-int64(len(values)) {
		return fmt.Errorf("cannot write %d values at %d of %d", len(values), offset, w.len)
	}
	return writeFloats(w.file, values, w.start+4*offset)
}

// Commit puts the file in place.
func (w *Writer) Commit() error {
	defer w.Abort()
	return w.file.CloseAtomicallyReplace()
}

// Abort discards the file. After Commit it does nothing, so it can be deferred.
func (w *Writer) Abort() {
	_ = w.file.Cleanup() // the caller is already reporting the first failure
}
