//go:build unix

package kernel

import (
	"cmp"
	"os"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
)

func TestChoose(t *testing.T) {
	for setting, want := range map[string]string{"": available()[0].name, " Scalar\n": "scalar"} {
		if k, err := choose(setting); err != nil || k.name != want {
			t.Errorf("%q chose %q, %v; want %s", setting, k.name, err, want)
		}
	}
	foreign := map[string]string{"arm64": "avx2"}[runtime.GOARCH]
	for _, setting := range []string{"sse", cmp.Or(foreign, "neon")} {
		if _, err := choose(setting); err == nil || !strings.Contains(err.Error(), setting) || !strings.Contains(err.Error(), "scalar") {
			t.Errorf("%q gave %v; want an error that names it and the kernels that run", setting, err)
		}
	}
}

// counting replaces the routines of the codecs with ones that only count their
// calls, so that any CPU can check that they are reached. Missing ones stay missing.
func counting(s *simd, calls *int) *simd {
	replace := func(routines []routine) {
		for i, r := range routines {
			if r != nil {
				routines[i] = func(*args) { *calls++ }
			}
		}
	}
	for _, routines := range [][]routine{s.copy[:], s.encodeMX4[:], s.ditherMX4[:], s.quantize[:]} {
		replace(routines)
	}
	for i := range s.decodeMX4 {
		replace(s.decodeMX4[i][:])
	}
	for i := range s.dequantize {
		replace(s.dequantize[i][:])
	}
	for to := range s.multiply {
		for from := range s.multiply[to] {
			replace(s.multiply[to][from][:])
		}
	}
	replace(s.quantizeRotated[:])
	for i := range s.decodeRotated {
		replace(s.decodeRotated[i][:])
	}
	for _, r := range []*routine{&s.peaks, &s.scales, &s.groupPeaks, &s.binades, &s.rotate, &s.gains, &s.rotatedScales, &s.packRotated, &s.packRot4} {
		*r = func(*args) {}
	}
	if s.narrow != nil {
		counting(s.narrow, calls)
	}
	return s
}

func TestEveryCodecIsTunedWhereTheDocsSaySo(t *testing.T) {
	docs, err := os.ReadFile("../../../docs/formats.md")
	if err != nil {
		t.Fatal(err)
	}
	claims := regexp.MustCompile("(?m)^\\| `(\\w+)` \\| "+runtime.GOARCH+" .*\\| all \\|$").FindAllSubmatch(docs, -1)
	built := map[string]kernel{}
	for _, k := range builtKernels() {
		built[k.name] = k
	}
	if len(claims) != len(built) {
		t.Errorf("the docs claim %d tuned kernels for %s, and there are %d", len(claims), runtime.GOARCH, len(built))
	}
	tested := map[format.Kind]bool{}
	for _, name := range codecNames {
		tested[mustParse(name).Kind()] = true
	}
	if len(tested) != int(format.Kinds) {
		t.Errorf("the tests cover %d formats of %d", len(tested), format.Kinds)
	}
	calls := 0
	for _, claim := range claims {
		k, ok := built[string(claim[1])]
		if !ok {
			t.Fatalf("there is no kernel %s", claim[1])
		}
		k.simd = counting(k.simd, &calls)
		for _, name := range codecNames {
			for _, decode := range []bool{false, true} {
				s, p := mustParse(name), format.Piece{Rows: 2, Cols: 4096, Stride: 8192}
				calls = 0
				k.run(&Job{
					Spec: s, Decode: decode, Data: make([]byte, s.Size(p.Rows, p.Cols)), Tensor: make([]byte, 4*2*p.Stride), Factor: 1, Terms: 1,
				}, []format.Piece{p})
				if calls == 0 {
					t.Errorf("%s ran no assembly for %s with decode=%t", k.name, name, decode)
				}
			}
		}
	}
}

// TestKernelsOfThisCPU says which kernels the other tests had to leave out.
func TestKernelsOfThisCPU(t *testing.T) {
	for _, k := range builtKernels() {
		t.Run(k.name, func(t *testing.T) {
			if !k.runs {
				t.Skip("this CPU lacks the instructions")
			}
			if got, err := choose(k.name); err != nil || got.simd.lanes != k.simd.lanes {
				t.Errorf("chose %s, %v", got.name, err)
			}
		})
	}
}
