// Package dl loads vendors' shared libraries, and never closes them: they keep
// threads and exit handlers.
package dl

import (
	"errors"
	"fmt"
	"runtime"
	"strings"

	"github.com/ebitengine/purego"
)

// ErrMissing means that no file exists, as opposed to one that cannot load.
var ErrMissing = errors.New("is not installed")

// noLoad makes dlopen succeed only for a library that is already loaded.
const noLoad = 4

// Open loads the first of files that exists, and says which. A library that the
// process has already loaded comes first: PyTorch brings its own copies, and its
// streams and pointers mean nothing to a second one.
func Open(files ...string) (handle uintptr, file string, err error) {
	// The reason that dlopen failed belongs to a thread, and purego fetches it in
	// a second call.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for _, file := range files {
		if handle, err := purego.Dlopen(file, purego.RTLD_NOW|noLoad); err == nil {
			return handle, file, nil
		}
	}
	for _, file := range files {
		handle, err := purego.Dlopen(file, purego.RTLD_NOW)
		if err == nil || !strings.HasPrefix(err.Error(), file+": cannot open shared object file: No such file") {
			return handle, file, err
		}
	}
	return 0, "", fmt.Errorf("%s %w", files[0], ErrMissing)
}
