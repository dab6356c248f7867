package main

// #include "mxcomm.h"
import "C"

import (
	"errors"

	"github.com/mxcomm/mxcomm/compress"
)

type place struct{ platform, index C.int32_t }

var errNoGPU = errors.New("this build has no GPU kernels")

func kernelAt(at place) (string, error) {
	if at.platform == C.MXCOMM_CPU {
		return compress.Kernel()
	}
	return "", errNoGPU
}

func (c call) encodeOnGPU() error { return errNoGPU }

func (c call) decodeOnGPU(compress.DecodeOptions) error { return errNoGPU }
