package gpukernel

import "unsafe"

// ParameterBytes is the size of what the kernel is launched with.
func (k Kernel) ParameterBytes() uintptr {
	var a deltaArguments
	switch k {
	case deltaEncode16, deltaEncode32, deltaGather:
		return unsafe.Sizeof(a.encoding)
	case deltaDecode16, deltaDecode32:
		return unsafe.Sizeof(a.decoding)
	case deltaAssert:
		return unsafe.Sizeof(a.assertion)
	case deltaCopy:
		return unsafe.Sizeof(a.copying)
	}
	return unsafe.Sizeof(arguments{})
}
