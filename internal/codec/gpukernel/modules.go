package gpukernel

import (
	"fmt"
	"math"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

// Module is the code of one file in src/formats. The driver compiles PTX when
// it loads it, so a job pays only for the modules that it uses.
type Module int

const (
	mx4 Module = iota
	mx4Stochastic
	fp8
	signedByte
	half
	none
	rotated
	// ModuleCount is the number of modules.
	ModuleCount
)

var modules = [...]struct {
	name   string
	codecs []string
}{
	mx4:           {"mx4", []string{"mx4:8", "mx4:16:floor", "mx4:32:ceil"}},
	mx4Stochastic: {"mx4_stochastic", []string{"mx4:16:stochastic=1"}},
	fp8:           {"fp8", []string{"e4m3fn:32", "e5m2:row", "e4m3fnuz:512", "e5m2fnuz:8"}},
	signedByte:    {"int8", []string{"int8:32", "int8:row"}},
	half:          {"half", []string{"bf16", "fp16"}},
	none:          {"none", []string{"none"}},
	rotated:       {"rotated", []string{"rot4", "rot3", "rot8"}},
	Peer:          {name: "peer"},
	Delta:         {name: "delta"},
}

func (m Module) String() string { return modules[m].name }

// Samples names codecs that, between them, take each of the module's paths.
func (m Module) Samples() []string { return modules[m].codecs }

// ModuleOf returns the module that serves a codec.
func ModuleOf(s format.Spec) Module {
	if s.Stochastic() {
		return mx4Stochastic
	}
	if s.Kind().Rotated() {
		return rotated
	}
	return [...]Module{
		format.None: none, format.BF16: half, format.FP16: half, format.MX4: mx4, format.Int8: signedByte,
		format.E4M3FN: fp8, format.E5M2: fp8, format.E4M3FNUZ: fp8, format.E5M2FNUZ: fp8,
	}[s.Kind()]
}

// options is what the constructor of the codec's format reads.
func options(s format.Spec, dtype format.DType, key uint64) [4]uint32 {
	switch kind := s.Kind(); {
	case kind == format.MX4:
		// A sum's shortcut ends at scale 146, and cannot amend a term for float16.
		quickScale := uint32(146)
		if dtype == format.Float16 {
			quickScale = format.MX4Scale65536 - 1
		}
		return [4]uint32{s.ScaleAdd(), uint32(key), uint32(key >> 32), quickScale}
	case kind.Scaled():
		layout := [...]struct{ mantissa, bias uint32 }{
			format.E4M3FN: {3, 7}, format.E5M2: {2, 15}, format.E4M3FNUZ: {3, 8}, format.E5M2FNUZ: {2, 16}, format.Int8: {},
		}[kind]
		return [4]uint32{math.Float32bits(kind.Largest()), math.Float32bits(1 / kind.Largest()), layout.mantissa, layout.bias}
	case kind == format.BF16:
		return [4]uint32{uint32(format.BFloat16)}
	default:
		return [4]uint32{uint32(format.Float16)}
	}
}

// Kernel is one of the kernels that a module may have.
type Kernel int

const (
	encode Kernel = iota
	encodeGeneral
	encodeLong
	decode
	decodeAdd
	decodeWide
	sumEncode
	sumEncode16
	sumEncode32
	sumDecode
	deltaEncode16
	deltaEncode32
	deltaGather
	deltaDecode16
	deltaDecode32
	deltaAssert
	deltaCopy
	// KernelCount is the number of kinds of kernel.
	KernelCount
)

// kernels mirrors src/kernels.h and src/delta/delta.cu.
var kernels = [KernelCount]struct {
	name          string
	values, depth int // in a slot, and slots a lane
}{
	encode:        {"encode", 8, 4},
	encodeGeneral: {"encode_general", 8, 4},
	encodeLong:    {"encode_long", 8, 4},
	decode:        {"decode", 4, 4},
	decodeAdd:     {"decode_add", 4, 4},
	decodeWide:    {"decode_wide", 8, 4},
	sumEncode:     {"sum_encode", 8, 1},
	sumEncode16:   {"sum_encode_16", 8, 1},
	sumEncode32:   {"sum_encode_32", 8, 1},
	sumDecode:     {"sum_decode", 4, 2},
	deltaEncode16: {name: "encode_16"},
	deltaEncode32: {name: "encode_32"},
	deltaGather:   {name: "gather"},
	deltaDecode16: {name: "decode_16"},
	deltaDecode32: {name: "decode_32"},
	deltaAssert:   {name: "assert"},
	deltaCopy:     {name: "copy"},
}

func (k Kernel) tileSlots() int { return kernels[k].depth * Threads }

// Kernels lists those that the module has.
func (m Module) Kernels() []Kernel {
	if m == Delta {
		return []Kernel{deltaEncode16, deltaEncode32, deltaGather, deltaDecode16, deltaDecode32, deltaAssert, deltaCopy}
	}
	if m == rotated {
		return []Kernel{encode, encodeGeneral, decode, decodeWide, sumEncode, sumDecode}
	}
	list := []Kernel{encode, encodeGeneral, decode, decodeAdd, decodeWide, sumEncode, sumEncode16, sumEncode32, sumDecode}
	if m == fp8 || m == signedByte {
		list = append(list, encodeLong)
	}
	return list
}

// KernelName is the symbol of a kernel in the module.
func (m Module) KernelName(k Kernel) string { return fmt.Sprintf("%v_%s", m, kernels[k].name) }
