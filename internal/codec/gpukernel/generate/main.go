// Command generate compiles the GPU kernels into the folder images. It needs
// clang-22, lld-22 and llvm-22, and no vendor's toolkit.
package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
)

func main() {
	scratch, err := os.MkdirTemp("", "mxcomm-kernels")
	if err != nil {
		log.Fatal(err)
	}
	var jobs errgroup.Group
	jobs.SetLimit(runtime.GOMAXPROCS(0))
	for m := range gpukernel.Delta + 1 {
		for _, target := range m.Targets() {
			jobs.Go(func() error { return generate(m, target, scratch) })
		}
	}
	if err := errors.Join(jobs.Wait(), os.RemoveAll(scratch)); err != nil {
		log.Fatal(err)
	}
}

var ptxComment = regexp.MustCompile(`(?m)\s*//.*$`)

func generate(m gpukernel.Module, target, scratch string) error {
	output := filepath.Join(scratch, m.String()+"."+target)
	args := []string{
		"--cuda-device-only", "--offload-arch=" + target, "-nogpulib", "-nogpuinc",
		"-std=c++20", "-O3", "-Wall", "-Werror",
		// A fused or flushed operation would change bytes.
		"-ffp-contract=off", "-fno-gpu-flush-denormals-to-zero",
		// These would bring the folder's path and the compiler's build into the image.
		"-fuse-cuid=none", "-fno-ident",
	}
	if gpukernel.IsPTX(target) {
		// An installed toolkit would choose a later PTX version than CUDA 12.0's 8.0.
		args = append(args, "-x", "cuda", "-S", "--cuda-path="+scratch, "--cuda-feature=+ptx80")
	} else {
		// ROCm 6 does not load clang's default, version 6.
		args = append(args, "-x", "hip", "--no-gpu-bundle-output", "-mcode-object-version=5",
			"-fhip-fp32-correctly-rounded-divide-sqrt")
	}
	args = append(args, m.SourcePath(), "-o", output)
	if text, err := exec.Command("clang-22", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("clang-22 for %v on %s: %w\n%s", m, target, err, text)
	}
	if !gpukernel.IsPTX(target) {
		// The linker signs its work.
		if text, err := exec.Command("llvm-objcopy-22", "--remove-section=.comment", output).CombinedOutput(); err != nil {
			return fmt.Errorf("llvm-objcopy-22: %w\n%s", err, text)
		}
	}
	image, err := os.ReadFile(output)
	if err != nil {
		return err
	}
	if gpukernel.IsPTX(target) {
		image = ptxComment.ReplaceAll(image, nil)
	}
	// Another Go release may compress the same image into other bytes.
	if old, err := m.Image(target); err == nil && bytes.Equal(old, image) {
		return nil
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if _, err := w.Write(image); err != nil {
		return err
	}
	return errors.Join(w.Close(), os.WriteFile(m.ImagePath(target), packed.Bytes(), 0o644))
}
