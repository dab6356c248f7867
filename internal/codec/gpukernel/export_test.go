package gpukernel

import "unsafe"

const ParameterBytes = unsafe.Sizeof(arguments{})
