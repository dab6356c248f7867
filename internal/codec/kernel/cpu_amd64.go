package kernel

import "golang.org/x/sys/cpu"

func builtKernels() []kernel {
	x := &cpu.X86
	// Every CPU that has these two has F16C as well.
	avx2 := kernel{"avx2", newAVX2(), x.HasAVX2 && x.HasFMA}
	avx512 := kernel{"avx512", newAVX512(), avx2.runs && x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL}
	avx512.simd.narrow, avx512.simd.narrowMX4 = avx2.simd, isZen3Or4()
	return []kernel{avx512, avx2}
}

// isZen3Or4 reports whether the CPU is of AMD's family 19h. Zen 4 takes two turns
// for each AVX-512 instruction, and encodes MX4 quicker with AVX2.
func isZen3Or4() bool {
	const authenticAMD, familyBits, family = 'A' | 'u'<<8 | 't'<<16 | 'h'<<24, 0xFF<<20 | 0xF<<8, (0x19-0xF)<<20 | 0xF<<8
	_, vendor := cpuid(0)
	signature, _ := cpuid(1)
	return vendor == authenticAMD && signature&familyBits == family
}

func cpuid(leaf uint32) (eax, ebx uint32)

// The control register is MXCSR. Its low six bits only record exceptions.
const (
	defaultControl = 0x1F80
	controlMask    = 0xFFC0
)

func getControl() uint32
func setControl(bits uint32)

// fence orders the stores that bypassed the cache before all later ones.
func fence()
