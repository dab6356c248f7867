package kernel

import "golang.org/x/sys/cpu"

func builtKernels() []kernel {
	x := &cpu.X86
	// Every CPU that has these two has F16C as well.
	avx2 := kernel{"avx2", newAVX2(), x.HasAVX2 && x.HasFMA}
	avx512 := kernel{"avx512", newAVX512(), avx2.runs && x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL}
	avx512.simd.narrow = avx2.simd
	return []kernel{avx512, avx2}
}

// The control register is MXCSR. Its low six bits only record exceptions.
const (
	defaultControl = 0x1F80
	controlMask    = 0xFFC0
)

func getControl() uint32
func setControl(bits uint32)

// fence orders the stores that bypassed the cache before all later ones.
func fence()
