package kernel

import "golang.org/x/sys/cpu"

func tunedKernels() []kernel {
	// Every CPU that has these two has F16C as well.
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA {
		return nil
	}
	avx2 := kernel{"avx2", newAVX2()}
	if !cpu.X86.HasAVX512F || !cpu.X86.HasAVX512BW || !cpu.X86.HasAVX512DQ || !cpu.X86.HasAVX512VL {
		return []kernel{avx2}
	}
	avx512 := kernel{"avx512", newAVX512()}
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
