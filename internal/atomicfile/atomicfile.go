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

// Replace starts a file that takes the place of path, or of the file that it
// links to, on CloseAtomicallyReplace. It refuses to replace any of the inputs.
func Replace(path string, inputs ...string) (*renameio.PendingFile, error) {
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
	file, err := renameio.NewPendingFile(target,
		renameio.WithTempDir(filepath.Dir(target)), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok { // it names the temporary file
		return nil, fmt.Errorf("cannot write %s: %w", path, pathErr.Err)
	}
	return file, err
}
