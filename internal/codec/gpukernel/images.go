// Package gpukernel holds the GPU kernels, as source and compiled for each
// target, and turns a call into their launches.
package gpukernel

import (
	"compress/gzip"
	"embed"
	"fmt"
	"io"
	"strconv"
	"strings"
)

//go:generate go run ./generate

// Sources holds the folder src, for tests that compile it for the host.
//
//go:embed src
var Sources embed.FS

//go:embed images
var images embed.FS

// Targets lists what the module is compiled for. An "sm_" target is PTX text,
// which every NVIDIA GPU from that one on can load; the newest comes first.
func (m Module) Targets() []string {
	targets := []string{"sm_90", "sm_80", "gfx942", "gfx950"}
	if m == fp8 { // No other uses an instruction that sm_80 lacks.
		return targets
	}
	return targets[1:]
}

// IsPTX reports whether a target or architecture is NVIDIA's.
func IsPTX(target string) bool { return strings.HasPrefix(target, "sm_") }

// TargetOf returns the best target whose image runs on an architecture.
func (m Module) TargetOf(arch string) (string, error) {
	capability := func(name string) int {
		n, _ := strconv.Atoi(strings.TrimPrefix(name, "sm_"))
		return n
	}
	for _, target := range m.Targets() {
		if target == arch || IsPTX(target) && capability(arch) >= capability(target) {
			return target, nil
		}
	}
	return "", fmt.Errorf("there are no kernels for %s, only for sm_80 and later, gfx942 and gfx950", arch)
}

// SourcePath is the module's file among the Sources.
func (m Module) SourcePath() string {
	if m >= ModuleCount {
		return fmt.Sprintf("src/%v/%v.cu", m, m)
	}
	return "src/formats/" + m.String() + ".cu"
}

// ImagePath is where the module's image lies, from this package's folder.
func (m Module) ImagePath(target string) string { return fmt.Sprintf("images/%v.%s.gz", m, target) }

// Image returns the module's PTX text or code object.
func (m Module) Image(target string) ([]byte, error) {
	file, err := images.Open(m.ImagePath(target))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	r, err := gzip.NewReader(file)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}
