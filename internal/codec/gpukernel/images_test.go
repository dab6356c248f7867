package gpukernel_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/gpukernel"
	"github.com/mxcomm/mxcomm/internal/gpu/driver/drivertest"
)

// eachImage writes each PTX text, or each code object, to a file.
func eachImage(t *testing.T, ptx bool, test func(t *testing.T, m gpukernel.Module, target, file string)) {
	for m := range gpukernel.Delta + 1 {
		for _, target := range m.Targets() {
			if gpukernel.IsPTX(target) != ptx || m == gpukernel.Peer { // Package gpupeer inspects that one.
				continue
			}
			t.Run(m.String()+"/"+target, func(t *testing.T) {
				t.Parallel()
				file := filepath.Join(t.TempDir(), "image")
				image, err := m.Image(target)
				if err := errors.Join(err, os.WriteFile(file, image, 0o644)); err != nil {
					t.Fatal(err)
				}
				test(t, m, target, file)
			})
		}
	}
}

func output(t *testing.T, tool string, args ...string) string {
	t.Helper()
	text, err := exec.Command(drivertest.Tool(t, tool), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", tool, err, text)
	}
	return string(text)
}

func wantInEachKernel(t *testing.T, m gpukernel.Module, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if n := len(regexp.MustCompile(pattern).FindAllString(text, -1)); n != len(m.Kernels()) {
			t.Errorf("%d kernels match %s, want %d", n, pattern, len(m.Kernels()))
		}
	}
}

// wantParameters looks for a pattern that is made of each kernel's name and the size of its parameter.
func wantParameters(t *testing.T, m gpukernel.Module, text string, pattern func(name string, size uintptr) string) {
	t.Helper()
	for _, k := range m.Kernels() {
		want := pattern(m.KernelName(k), k.ParameterBytes())
		if !regexp.MustCompile(want).MatchString(text) || k.ParameterBytes() > 4096 {
			t.Errorf("nothing matches %s, or that is more than a driver takes", want)
		}
	}
}

func TestPTX(t *testing.T) {
	// Few GPUs are quick at float64, and the others here change bytes.
	forbidden := regexp.MustCompile(`\S*(\.f64|\.ftz|\.approx|\.local|(mul|add|sub)\.f32)\S*`)
	eachImage(t, true, func(t *testing.T, m gpukernel.Module, target, _ string) {
		image, _ := m.Image(target)
		if !bytes.Contains(image, []byte(".version 8.0\n.target "+target+"\n")) {
			t.Errorf("CUDA 12.0 cannot load %.40q", image)
		}
		if found := forbidden.Find(image); found != nil {
			t.Errorf("the PTX has %s", found)
		}
		wantParameters(t, m, string(image), func(name string, size uintptr) string {
			return fmt.Sprintf(`\.param \.align 8 \.b8 %s_param_0\[%d\]\s+\)\s+\.maxntid %d\b`, name, size, gpukernel.Threads)
		})
	})
}

func TestPTXAssemblesWithoutSpills(t *testing.T) {
	if !strings.Contains(output(t, "ptxas", "--help"), "sm_103") && os.Getenv("MXCOMM_TEST_STRICT") != "1" {
		t.Skip("this ptxas does not know sm_103: it is older than CUDA 12.9")
	}
	eachImage(t, true, func(t *testing.T, m gpukernel.Module, target, file string) {
		for _, arch := range []string{"sm_80", "sm_90", "sm_100", "sm_103"} {
			if best, _ := m.TargetOf(arch); best != target {
				continue
			}
			report := output(t, "ptxas", "-v", "--warn-on-double-precision-use", "--warning-as-error", "-arch="+arch, file, "-o", file+".cubin")
			wantInEachKernel(t, m, report, `\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads`)
		}
	})
}

func TestCodeObjects(t *testing.T) {
	eachImage(t, false, func(t *testing.T, m gpukernel.Module, target, file string) {
		notes := output(t, "llvm-readelf-22", "--file-header", "--notes", file)
		// ABI version 3 is code object version 5.
		for _, pattern := range []string{`ABI Version:\s+3\n`, `amdhsa.target:\s+amdgcn-amd-amdhsa--` + target + `\n`} {
			if !regexp.MustCompile(pattern).MatchString(notes) {
				t.Errorf("nothing matches %s", pattern)
			}
		}
		// A kernel's notes are in the order of the alphabet, and the next kernel's start with a dash and a dot.
		wantParameters(t, m, notes, func(name string, size uintptr) string {
			return fmt.Sprintf(`\.args:\s+- \.offset:\s+0\s+\.size:\s+%d\s+\.value_kind:\s+by_value\s+\.group_segment[^-]*`+
				`\.kernarg_segment_size:\s+%[1]d\n(?:[^-]|- \d)*\.symbol:\s+%s\.kd\n`, size, name)
		})
		wantInEachKernel(t, m, notes,
			fmt.Sprintf(`\.max_flat_workgroup_size:\s+%d\n`, gpukernel.Threads),
			`\.wavefront_size:\s+64\n`, `\.private_segment_fixed_size:\s+0\n`, `\.vgpr_spill_count:\s+0\n`)
		descriptors := output(t, "llvm-objdump-22", "--disassemble-all", "--section=.rodata", file)
		wantInEachKernel(t, m, descriptors, `denorm_mode_32 3\n`, `denorm_mode_16_64 3\n`, `round_mode_32 0\n`)
		if found := regexp.MustCompile(`v_\w*(_f64|_mix)\w*`).FindString(output(t, "llvm-objdump-22", "--disassemble", file)); found != "" {
			t.Errorf("the code has %s", found)
		}
	})
}
