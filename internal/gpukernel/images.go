// Package gpukernel holds the GPU kernels, as source and compiled for each
// target, and turns a call into their launches.
package gpukernel

import (
	"compress/gzip"
	"embed"
	"fmt"
	"io"
	"slices"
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

// PTX is the target whose text every NVIDIA GPU from that one on can load.
const PTX = "sm_80"

// Targets lists what the kernels are compiled for.
var Targets = []string{PTX, "gfx942", "gfx950"}

// TargetOf returns the target whose images run on an architecture.
func TargetOf(arch string) (string, error) {
	if number, ok := strings.CutPrefix(arch, "sm_"); ok {
		if n, _ := strconv.Atoi(number); n >= 80 {
			return PTX, nil
		}
	} else if slices.Contains(Targets, arch) {
		return arch, nil
	}
	return "", fmt.Errorf("there are no kernels for %s, only for %s and later, %s", arch, PTX, strings.Join(Targets[1:], " and "))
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
