package main

// #include "mxcomm.h"
import "C"

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/compress/gpu"
)

// place is a platform of the header and a device's index there.
type place struct{ platform, index C.int32_t }

// GPUs stay open for the life of the process: captured graphs point at their kernels.
var (
	devicesMu sync.Mutex
	devices   = map[place]*gpu.Device{}
	platforms = map[C.int32_t]string{C.MXCOMM_CUDA: "cuda", C.MXCOMM_HIP: "hip"}
)

func openGPU(at place) (*gpu.Device, error) {
	devicesMu.Lock()
	defer devicesMu.Unlock()
	if d, ok := devices[at]; ok {
		return d, nil
	}
	platform, ok := platforms[at.platform]
	if !ok {
		return nil, fmt.Errorf("unknown platform %d", at.platform)
	}
	d, err := gpu.Open(platform, int(at.index))
	if err == nil {
		devices[at] = d
	}
	return d, err
}

// orHost returns nil for the CPU.
func (at place) orHost() (*gpu.Device, error) {
	if at.platform == C.MXCOMM_CPU {
		return nil, nil
	}
	return openGPU(at)
}

func kernelAt(at place) (string, error) {
	if at.platform == C.MXCOMM_CPU {
		return compress.Kernel()
	}
	d, err := openGPU(at)
	if err != nil {
		return "", err
	}
	return d.Kernel(), nil
}

func (c call) encodeOnGPU() error {
	d, err := openGPU(place{c.job.platform, c.job.device})
	if err != nil {
		return err
	}
	return d.Encode(gpu.Stream(c.job.stream), c.codec, c.deviceBytes(), c.deviceTensor(), c.pieces, gpu.EncodeOptions{
		Step:           uint64(c.job.step),
		Residual:       uintptr(unsafe.Pointer(c.job.residual)),
		ResidualFactor: float32(c.job.residual_factor),
	})
}

func (c call) decodeOnGPU(o compress.DecodeOptions) error {
	d, err := openGPU(place{c.job.platform, c.job.device})
	if err != nil {
		return err
	}
	return d.Decode(gpu.Stream(c.job.stream), c.codec, c.deviceTensor(), c.deviceBytes(), c.pieces, o)
}

func (c call) deviceBytes() gpu.Buffer {
	return gpu.Buffer{Ptr: uintptr(c.job.encoded), Len: int(c.job.size)}
}

func (c call) deviceTensor() gpu.Tensor {
	return gpu.Tensor{Ptr: uintptr(c.job.values), Len: int(c.job.length), DType: compress.DType(c.job.dtype)}
}
