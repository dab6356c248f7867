package drivertest

import (
	"cmp"
	"fmt"
	"os"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/mxcomm/mxcomm/internal/gpu/dl"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// Capture makes a CUDA graph of what enqueue puts on a stream, on the stand-in or
// on a GPU, and returns a function that replays it there.
func Capture(c *driver.Context, s driver.Stream, enqueue func() error) (replay func() error, err error) {
	handle, _, err := dl.Open(cmp.Or(os.Getenv("MXCOMM_CUDA_LIBRARY"), "libcuda.so.1"))
	if err != nil {
		return nil, err
	}
	made := new(struct{ graph, runnable uintptr })
	err = c.Do(func() error {
		return cmp.Or(call(handle, "cuStreamBeginCapture_v2", uintptr(s), 0), enqueue(),
			call(handle, "cuStreamEndCapture", uintptr(s), uintptr(unsafe.Pointer(&made.graph))),
			call(handle, "cuGraphInstantiateWithFlags", uintptr(unsafe.Pointer(&made.runnable)), made.graph, 0))
	})
	return func() error {
		return c.Do(func() error { return call(handle, "cuGraphLaunch", made.runnable, uintptr(s)) })
	}, err
}

//go:uintptrescapes
func call(library uintptr, name string, args ...uintptr) error {
	function, err := purego.Dlsym(library, name)
	if err != nil {
		return err
	}
	if status, _, _ := purego.SyscallN(function, args...); int32(status) != 0 {
		return fmt.Errorf("%s: status %d", name, int32(status))
	}
	return nil
}
