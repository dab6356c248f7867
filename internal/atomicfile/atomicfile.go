// Package atomicfile writes files that appear whole or not at all.
package atomicfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// File is a file being written. Where the file system allows, it has no name
// yet, so that nothing is left however the process ends. Elsewhere it has a
// hidden one, which Cleanup removes.
type File struct {
	*os.File
	named        *renameio.PendingFile
	path, target string // as given, and with links followed
}

// Replace starts a file that takes the place of path, or of the file that it
// links to, on CloseAtomicallyReplace. It refuses to replace any of the inputs.
func Replace(path string, inputs ...string) (*File, error) {
	target := path
	if old, err := os.Stat(path); err == nil {
		// Renaming over a device such as /dev/null would remove the device.
		if !old.Mode().IsRegular() {
			return nil, fmt.Errorf("cannot write %s: it is not a regular file", path)
		}
		for _, input := range inputs {
			if info, err := os.Stat(input); err == nil && os.SameFile(old, info) {
				return nil, fmt.Errorf("cannot write %s: it is the input", path)
			}
		}
		if target, err = filepath.EvalSymlinks(path); err != nil {
			return nil, err
		}
	}
	// This is also the check that the folder takes a file of that name.
	named, err := renameio.NewPendingFile(target,
		renameio.WithTempDir(filepath.Dir(target)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return nil, describe(path, err)
	}
	f := &File{File: named.File, named: named, path: path, target: target}
	if err := f.dropName(); err != nil {
		_ = f.Cleanup()
		return nil, describe(path, err)
	}
	return f, nil
}

// unnamed is a variable so that tests can play a file system without such files.
var unnamed = createUnnamed

// dropName changes to a file with no name, if the file system has those.
func (f *File) dropName() error {
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if file, err := unnamed(filepath.Dir(f.target)); err == nil {
		f.File = file
		return errors.Join(file.Chmod(info.Mode().Perm()), f.named.Cleanup())
	}
	return nil
}

func (f *File) hasName() bool { return f.File == f.named.File }

// Write is os.File's, with errors that name the path being written.
func (f *File) Write(b []byte) (int, error) {
	n, err := f.File.Write(b)
	return n, describe(f.path, err)
}

// WriteAt is os.File's, with errors that name the path being written.
func (f *File) WriteAt(b []byte, offset int64) (int, error) {
	n, err := f.File.WriteAt(b, offset)
	return n, describe(f.path, err)
}

// CloseAtomicallyReplace puts the file in place.
func (f *File) CloseAtomicallyReplace() error {
	if f.hasName() {
		return describe(f.path, f.named.CloseAtomicallyReplace())
	}
	// Linking cannot replace a file, so the whole file has the hidden name for a moment.
	hidden := f.named.Name()
	err := f.Sync()
	if err == nil {
		err = link(f.File, hidden)
	}
	if err != nil {
		return describe(f.path, err)
	}
	if err = f.Close(); err == nil {
		err = os.Rename(hidden, f.target)
	}
	if err != nil {
		_ = os.Remove(hidden)
	}
	return describe(f.path, err)
}

// Cleanup discards the file. After CloseAtomicallyReplace it does nothing.
func (f *File) Cleanup() error {
	if f.hasName() {
		return f.named.Cleanup()
	}
	if err := f.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

// describe names path, where the system's error names the temporary file.
func describe(path string, err error) error {
	if err == nil {
		return nil
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot write %s: %w", path, err)
}
