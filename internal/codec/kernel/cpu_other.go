//go:build !amd64 && !arm64

package kernel

func builtKernels() []kernel { return nil }

const (
	defaultControl = 0
	controlMask    = 0
)

func getControl() uint32 { return 0 }
func setControl(uint32)  {}
func fence()             {}
