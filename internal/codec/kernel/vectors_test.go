//go:build unix

package kernel

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// The vectors are FBGEMM's answers: NAME.gGROUP.ROUNDING.mx4 encodes NAME.f32.
func TestMX4Vectors(t *testing.T) {
	read := func(path string) []byte {
		b, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return b
	}
	const folder = "../../../compress/testdata/"
	paths, _ := filepath.Glob(folder + "*.mx4")
	if len(paths) != 48 {
		t.Fatalf("found %d vectors, want 48", len(paths))
	}
	eachKernel(t, func(t *testing.T, k kernel) {
		for _, path := range paths {
			parts := strings.Split(filepath.Base(path), ".")
			s, values, data := mustParse("mx4:"+parts[1][1:]+":"+parts[2]), floatsOf(read(folder+parts[0]+".f32")), read(path)
			for _, control := range []uint32{defaultControl, hostileControl} {
				var encoded []byte
				var decoded []float32
				withControl(control, func() { encoded, decoded = k.encodeRow(s, values, 0), k.decodeRow(s, data, len(values)) })
				if d := firstDifference(encoded, data); d != "" {
					t.Errorf("%s, control %#x: the encoding differs %s", path, control, d)
				}
				if parts[2] != "even" {
					continue
				}
				if d := firstDifference(raw.Bytes(decoded), read(strings.TrimSuffix(path, "mx4")+"decoded.f32")); d != "" {
					t.Errorf("%s, control %#x: the decoding differs %s", path, control, d)
				}
			}
		}
	})
}

// oracle casts the bytes from one of NumPy's or ml_dtypes' types to another.
func oracle(t *testing.T, input []byte, from, to string) []byte {
	const script = `import sys, ml_dtypes, numpy
numpy.seterr(all="ignore")
sys.stdout.buffer.write(numpy.frombuffer(sys.stdin.buffer.read(), sys.argv[1]).astype(sys.argv[2]).tobytes())`
	cmd := exec.CommandContext(t.Context(), "python3", "-c", script, from, to)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), &stderr
	output, err := cmd.Output()
	if err != nil {
		report := t.Skipf
		if os.Getenv("MXCOMM_TEST_STRICT") == "1" {
			report = t.Fatalf
		}
		report("needs python3 with ml_dtypes: %v\n%s", err, &stderr)
	}
	return output
}

func canonicalBytes(b []byte, dtype format.DType) []byte {
	for i := range len(b) / dtype.Size() {
		store(b, dtype, i, load(b, dtype, i))
	}
	return b
}

func TestFP8AgreesWithMLDtypes(t *testing.T) {
	one := raw.Bytes([]float32{1})
	for _, kind := range []format.Kind{format.E4M3FN, format.E5M2, format.E4M3FNUZ, format.E5M2FNUZ} {
		t.Run(kind.String(), func(t *testing.T) {
			s, name := mustParse(kind.String()+":row"), "float8_"+kind.String()
			codes := make([]byte, 256)
			for i := range codes {
				codes[i] = byte(i)
			}
			// Every bfloat16 value that scale 1 admits, with its two float32
			// neighbours. The row's peak is the largest code, so its scale is 1.
			var values []float32
			for h := range 1 << 16 {
				for _, x := range floatsNear(fromBF16(uint16(h))) {
					if magnitude(x) <= magnitude(kind.Largest()) {
						values = append(values, x)
					}
				}
			}
			decoded := canonicalBytes(oracle(t, codes, name, "float32"), format.Float32)
			encoded := append(oracle(t, raw.Bytes(values), "float32", name), one...)
			eachKernel(t, func(t *testing.T, k kernel) {
				if d := firstDifference(raw.Bytes(k.decodeRow(s, append(codes, one...), 256)), decoded); d != "" {
					t.Error("the decoding differs", d)
				}
				if d := firstDifference(k.encodeRow(s, values, 0), encoded); d != "" {
					t.Error("the encoding differs", d)
				}
			})
		})
	}
}

func TestCastsAgreeWithMLDtypes(t *testing.T) {
	codes := make([]byte, 2<<16)
	var values []float32 // Each code of both types, the ties between them, and their neighbours.
	for h := range 1 << 16 {
		codes[2*h], codes[2*h+1] = byte(h), byte(h>>8)
		for _, from := range []func(uint16) float32{fromBF16, fromFP16} {
			x, next := from(uint16(h)), from(uint16(h+1))
			values = append(append(values, floatsNear(x)...), floatsNear(x/2+next/2)...)
		}
	}
	values = append(values, floatsNear(65520)...)
	for codec, dtype := range map[string]format.DType{"bf16": format.BFloat16, "fp16": format.Float16} {
		decoded := canonicalBytes(oracle(t, codes, dtype.String(), "float32"), format.Float32)
		encoded := canonicalBytes(oracle(t, raw.Bytes(values), "float32", dtype.String()), dtype)
		eachKernel(t, func(t *testing.T, k kernel) {
			if d := firstDifference(raw.Bytes(k.decodeRow(mustParse(codec), codes, 1<<16)), decoded); d != "" {
				t.Error(codec, "decoding differs", d)
			}
			if d := firstDifference(k.encodeRow(mustParse(codec), values, 0), encoded); d != "" {
				t.Error(codec, "encoding differs", d)
			}
		})
	}
}
