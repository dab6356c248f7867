package driver

import (
	"fmt"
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

// Launch enqueues a grid of x by y blocks of a kernel that has one parameter.
// The driver has copied the parameter when Launch returns.
func (c *Context) Launch(s Stream, f Function, x, y, threads int, parameter unsafe.Pointer) error {
	frame := frames.Get().(*frame)
	defer frames.Put(frame)
	frame.parameter = parameter
	return c.call(launch, append(frame.words[:0], uintptr(f), uintptr(x), uintptr(y), 1, uintptr(threads), 1, 1,
		0, uintptr(s), uintptr(unsafe.Pointer(&frame.parameter)), 0)...)
}
