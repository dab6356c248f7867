// Package tensorfile reads .npy, .npz, .safetensors (sharded too) and raw .f32
// files in bounded memory, and writes .npy and .f32 files whole or not at all.
package tensorfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// File is an open tensor file. Its methods and its tensors' are safe for
// concurrent use.
type File struct {
	path    string
	file    *os.File
	tensors []Tensor
	stage   stage
	shards  []*File // of an index
}

// Open reads the file's headers and checks them against its size. The contents
// tell the format, except for raw float32 values, which need the suffix .f32.
// The index of a sharded checkpoint opens as one file, with its shards' tensors.
func Open(path string) (*File, error) {
	return openWith(path, func(f *File, size int64) error {
		head, err := readHead(f.file, size)
		switch {
		case err != nil:
			return err
		case isIndex(head, filepath.Base(path)):
			return f.openShards(size)
		}
		return f.readHeaders(size)
	})
}

func openWith(path string, list func(f *File, size int64) error) (*File, error) {
	file, size, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	f := &File{path: path, file: file}
	if err := list(f, size); err != nil {
		f.Close()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

func (f *File) readHeaders(size int64) (err error) {
	f.tensors, err = parse(f.file, size, filepath.Base(f.path))
	for i := range f.tensors {
		f.tensors[i].file, f.tensors[i].index = f, i
	}
	return err
}

// OpenBare opens a file that must have no header, and returns its size.
func OpenBare(path string) (*os.File, int64, error) {
	file, size, err := openRegular(path)
	if err != nil {
		return nil, 0, err
	}
	head, err := readHead(file, size)
	if err == nil && hasHeader(head) {
		err = errors.New("it starts with a NumPy, zip or safetensors header, where bare bytes were expected")
	}
	if err != nil {
		file.Close()
		return nil, 0, fmt.Errorf("%s: %w", path, err)
	}
	return file, size, nil
}

func openRegular(path string) (*os.File, int64, error) {
	info, err := os.Stat(path) // before opening, which waits forever on a pipe with no writer
	if err != nil {
		return nil, 0, err
	}
	if !info.Mode().IsRegular() {
		return nil, 0, fmt.Errorf("%s is not a regular file", path)
	}
	file, err := os.Open(path)
	return file, info.Size(), err
}

// Close releases the file and its scratch space. Reads under way fail promptly.
func (f *File) Close() error {
	err := f.file.Close()
	f.stage.close()
	for _, shard := range f.shards {
		err = errors.Join(err, shard.Close())
	}
	return err
}

// Paths lists what the tensors are read from: the file, and any shards.
func (f *File) Paths() []string {
	paths := []string{f.path}
	for _, shard := range f.shards {
		paths = append(paths, shard.path)
	}
	return paths
}

// Tensors lists every tensor in stored order, those that cannot be read too.
func (f *File) Tensors() []Tensor { return f.tensors }

// Pick returns the floating-point tensor with this name, or the only one if
// name is empty.
func (f *File) Pick(name string) (Tensor, error) {
	var named, readable []Tensor
	for _, t := range f.tensors {
		if name == "" || t.Name == name {
			named = append(named, t)
		}
		if t.Unreadable == nil {
			readable = append(readable, t)
		}
	}
	switch {
	case len(named) == 1 && named[0].Unreadable != nil:
		return Tensor{}, named[0].wrap(named[0].Unreadable)
	case len(named) == 1:
		return named[0], nil
	case len(readable) == 0:
		return Tensor{}, fmt.Errorf("%s holds no floating-point tensor", f.path)
	case name != "":
		return Tensor{}, fmt.Errorf("%s has no tensor %q; it holds %s", f.path, name, someNames(readable))
	case len(readable) > 1:
		return Tensor{}, fmt.Errorf("%s holds %d tensors; choose one with --tensor: %s", f.path, len(readable), someNames(readable))
	}
	return readable[0], nil
}

func someNames(tensors []Tensor) string {
	const most = 8
	var names []string
	for _, t := range tensors[:min(most, len(tensors))] {
		names = append(names, strconv.Quote(t.Name))
	}
	if len(tensors) > most {
		names = append(names, fmt.Sprintf("and %d more", len(tensors)-most))
	}
	return strings.Join(names, ", ")
}

var errPickle = errors.New("it is a pickle, which can run code when it is loaded; if you trust it, convert it: " +
	`safetensors.torch.save_file(torch.load(FILE), "out.safetensors") for a dict of tensors, ` +
	`or numpy.save("out.npy", tensor.float().numpy(force=True)) for one`)

// parse lists the tensors of a file with the base name given.
func parse(r io.ReaderAt, size int64, base string) ([]Tensor, error) {
	head, err := readHead(r, size)
	if err != nil {
		return nil, err
	}
	name, suffix := strings.TrimSuffix(base, filepath.Ext(base)), strings.ToLower(filepath.Ext(base))
	switch {
	case isLFSPointer(head):
		return nil, errors.New("it is a Git LFS pointer; fetch the file with `git lfs pull`")
	case suffix == ".f32" && hasHeader(head):
		return nil, errors.New("its name promises raw float32 values, but it starts with a NumPy, zip or safetensors header; rename it")
	case suffix == ".f32" && size%4 != 0:
		return nil, fmt.Errorf("truncated or not raw float32: %d bytes are no whole number of 4-byte values", size)
	case suffix == ".f32":
		return []Tensor{{Name: name, Nameless: true, Shape: []int{int(size / 4)}, DType: "float32", Bytes: size, element: element{kind: float32Kind}}}, nil
	case size == 0:
		return nil, errors.New("the file is empty")
	case isNPY(head):
		t, err := parseNPY(io.NewSectionReader(r, 0, size), size, name)
		if errors.Is(t.Unreadable, errObjects) {
			err = errObjects
		}
		t.Nameless = true
		return []Tensor{t}, err
	case isZip(head):
		return parseNPZ(r, size)
	case isSafetensors(head):
		return parseSafetensors(r, size)
	case size > 1 && head[0] == 0x80 && head[1] >= 2 && head[1] <= 5 && (size < 9 || head[8] != '{'):
		return nil, errPickle
	case suffix == ".safetensors":
		return parseSafetensors(r, size)
	case suffix == ".npy" || suffix == ".npz":
		return nil, fmt.Errorf("truncated or not a %s file: it starts with %q", suffix, head[:min(size, 8)])
	}
	return nil, errors.New("unknown format: expected .npy, .npz, .safetensors, its index.json, or raw little-endian float32 named .f32")
}

func readHead(r io.ReaderAt, size int64) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(r, 0, min(size, 32)))
}

func hasHeader(head []byte) bool { return isNPY(head) || isZip(head) || isSafetensors(head) }

func isLFSPointer(head []byte) bool { return bytes.HasPrefix(head, []byte("version https://git-lfs")) }

func isNPY(head []byte) bool { return bytes.HasPrefix(head, []byte(npyMagic)) }

// isZip knows an archive's first member, and the end record of an empty one.
func isZip(head []byte) bool {
	return bytes.HasPrefix(head, []byte("PK\x03\x04")) || bytes.HasPrefix(head, []byte("PK\x05\x06\x00\x00"))
}

func checkNames(tensors []Tensor) error {
	seen := make(map[string]bool, len(tensors))
	for _, t := range tensors {
		if seen[t.Name] {
			return fmt.Errorf("two tensors are named %q", t.Name)
		}
		seen[t.Name] = true
	}
	return nil
}
