package mxcomm

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mxcomm/mxcomm/compress/gpu"
	"github.com/mxcomm/mxcomm/internal/gpu/driver"
)

// OpenGPU opens the GPU that belongs to this rank: of the visible ones, that
// with the launcher's local rank, such as LOCAL_RANK. With fewer GPUs than ranks
// they are dealt out in turn, so a rank that is shown one GPU takes it. platform
// is "cuda", "hip", or "" for the first of those that has a GPU.
func OpenGPU(platform string) (*gpu.Device, error) {
	var cfg Config
	if !slices.ContainsFunc(launchers, func(l launcher) bool { return env(l.rank) != "" }) {
		cfg.WorldSize = 1 // the program gives Join its rank; only LOCAL_RANK can say more
	}
	l, err := cfg.launch()
	if err != nil {
		return nil, err
	}
	platforms := []string{platform}
	if platform == "" {
		platforms = []string{driver.CUDA, driver.HIP}
	}
	var absent []error
	for _, platform := range platforms {
		devices, err := driver.Devices(platform)
		if errors.Is(err, driver.ErrUnavailable) {
			absent = append(absent, err)
			continue
		} else if err != nil {
			return nil, err
		}
		return gpu.Open(platform, l.localRank%len(devices))
	}
	return nil, fmt.Errorf("local rank %d needs a GPU: %w", l.localRank, errors.Join(absent...))
}
