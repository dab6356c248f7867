package kernel

// NEON is part of every arm64 CPU.
func builtKernels() []kernel { return []kernel{{"neon", newNEON(), true}} }

// The control register is FPCR.
const (
	defaultControl = 0
	controlMask    = 0xFFFFFFFF
)

func getControl() uint32
func setControl(bits uint32)

func fence() {}
