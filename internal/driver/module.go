package driver

import (
	"fmt"
	"sync"
	"unsafe"
)

// Module is loaded device code.
type Module struct {
	handle uintptr
	image  []byte // HIP may read it until the module is unloaded
}

// Function is a kernel in a module.
type Function uintptr

// LoadModule loads PTX text or an AMD code object.
func (c *Context) LoadModule(image []byte) (*Module, error) {
	m := &Module{image: append(image[:len(image):len(image)], 0)} // PTX is a C string
	err := c.call(moduleLoad, uintptr(unsafe.Pointer(&m.handle)), uintptr(unsafe.Pointer(&m.image[0])))
	if err != nil {
		return nil, err
	}
	return m, nil
}

// UnloadModule unloads a module.
func (c *Context) UnloadModule(m *Module) error { return c.call(moduleUnload, m.handle) }

// Function finds a kernel by name.
func (c *Context) Function(m *Module, name string) (Function, error) {
	var f Function
	text := append([]byte(name), 0)
	err := c.call(moduleFunction, uintptr(unsafe.Pointer(&f)), m.handle, uintptr(unsafe.Pointer(&text[0])))
	if err != nil {
		return 0, fmt.Errorf("kernel %s: %w", name, err)
	}
	return f, nil
}

var parameterLists = sync.Pool{New: func() any { return new([1]unsafe.Pointer) }}

// Launch enqueues a one-dimensional grid of a kernel that has one parameter.
// The driver has copied the parameter when Launch returns.
func (c *Context) Launch(s Stream, f Function, blocks, threads int, parameter unsafe.Pointer) error {
	list := parameterLists.Get().(*[1]unsafe.Pointer)
	defer parameterLists.Put(list)
	list[0] = parameter
	return c.call(launch, uintptr(f), uintptr(blocks), 1, 1, uintptr(threads), 1, 1,
		0, uintptr(s), uintptr(unsafe.Pointer(list)), 0)
}
