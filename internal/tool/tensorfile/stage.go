package tensorfile

import (
	"archive/zip"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
)

// stage gives random access in C order to the one tensor last read, of those
// that do not lie in the file that way or whose checksum must be verified.
type stage struct {
	closed atomic.Bool

	mu     sync.Mutex
	index  int
	values values   // with a nil reader until a tensor is loaded
	temp   *os.File // behind values, if it is a copy
}

func (s *stage) read(t Tensor, take func(values) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values.r == nil || s.index != t.index {
		s.drop()
		if err := s.load(t); err != nil {
			s.drop()
			return err
		}
	}
	return take(s.values)
}

func (s *stage) load(t Tensor) error {
	s.index, s.values = t.index, values{t.file.file, t.start, t.element}
	if t.member != nil {
		if err := s.unzip(t.member); err != nil {
			return fmt.Errorf("unpacking it: %w", err)
		}
	}
	if !t.fortran {
		return nil
	}
	temp, err := newTemp()
	if err != nil {
		return err
	}
	// Widening a float16 would change its signalling NaNs. So 16-bit values pass
	// through as if they were bfloat16, whose bits a float32 holds as they are.
	from, to, write := s.values, element{kind: float32Kind}, writeFloats
	if t.element.size() == 2 {
		from.element.kind, to.kind, write = bfloat16Kind, t.element.kind, writeHighHalves
	}
	err = transpose(t.Shape, from.read, func(src []float32, offset int64) error {
		if s.closed.Load() {
			return os.ErrClosed
		}
		return write(temp, src, int64(to.size())*offset)
	})
	s.drop()
	s.values, s.temp = values{r: temp, element: to}, temp
	return err
}

// writeHighHalves stores the high 16 bits of each value at a position in bytes.
func writeHighHalves(w io.WriterAt, src []float32, position int64) error {
	buf := scratch.Get().(*[scratchBytes]byte)
	defer scratch.Put(buf)
	for part := range slices.Chunk(src, scratchBytes/2) {
		for i, v := range part {
			binary.LittleEndian.PutUint16(buf[2*i:], uint16(math.Float32bits(v)>>16))
		}
		if _, err := w.WriteAt(buf[:2*len(part)], position); err != nil {
			return err
		}
		position += 2 * int64(len(part))
	}
	return nil
}

// unzip reads the member to its end, which verifies its checksum, and keeps a
// copy only if it is compressed.
func (s *stage) unzip(member *zip.File) error {
	r, err := member.Open()
	if err != nil {
		return err
	}
	defer r.Close()
	sink := io.Discard
	if member.Method == zip.Store {
		offset, err := member.DataOffset()
		if err != nil {
			return err
		}
		s.values.start += offset
	} else {
		if s.temp, err = newTemp(); err != nil {
			return err
		}
		s.values.r, sink = s.temp, s.temp
	}
	_, err = io.Copy(sink, r)
	return err
}

func (s *stage) drop() {
	if s.temp != nil {
		s.temp.Close()
	}
	s.values, s.temp = values{}, nil
}

func (s *stage) close() {
	s.closed.Store(true)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drop()
}

// newTemp returns a file with no name, which vanishes however the process ends.
func newTemp() (*os.File, error) {
	temp, err := os.CreateTemp("", "mxcomm-")
	if err != nil {
		return nil, fmt.Errorf("compressed and Fortran-order tensors need scratch space in TMPDIR: %w", err)
	}
	if err := os.Remove(temp.Name()); err != nil {
		temp.Close()
		return nil, err
	}
	return temp, nil
}
