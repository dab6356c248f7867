//go:build unix

package kernel

import (
	"fmt"
	"hash/crc32"
	"math"
	"math/big"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/codec/sample"
	"github.com/mxcomm/mxcomm/internal/raw"
)

// rotatedErrors is the most that each codec may lose of Gaussian values.
var rotatedErrors = map[string]float64{"rot2": 0.37, "rot3": 0.195, "rot4": 0.099, "rot5": 0.052, "rot6": 0.027, "rot8": 0.0075}

func eachRotated(t *testing.T, test func(t *testing.T, s format.Spec, limit float64)) {
	for name, limit := range rotatedErrors {
		t.Run(name, func(t *testing.T) { test(t, mustParse(name), limit) })
	}
}

// thereAndBack is rows of a width after a round trip through the fastest kernel.
func thereAndBack(s format.Spec, values []float32, cols int) []float32 {
	pieces, got := []format.Piece{{Rows: len(values) / cols, Cols: cols, Stride: cols}}, make([]float32, len(values))
	k, c := available()[0], Job{Spec: s, Data: make([]byte, sizeOf(s, pieces)), Tensor: raw.Bytes(values), Factor: 1, Terms: 1}
	k.run(&c, pieces)
	c.Decode, c.Tensor = true, raw.Bytes(got)
	k.run(&c, pieces)
	return got
}

func slope(got, want []float32) float64 {
	var product, energy float64
	for i, x := range want {
		product, energy = product+float64(x)*float64(got[i]), energy+float64(x)*float64(x)
	}
	return product / energy
}

func TestRotatedErrorAndSlope(t *testing.T) {
	if testing.Short() {
		t.Skip("every kernel has the same error")
	}
	const n = 3 << 17
	r, gaussian := rand.New(rand.NewPCG(1, 1)), sample.Gaussian(n)
	student := slices.Clone(gaussian) // With three degrees of freedom.
	for i := range student {
		student[i] /= float32(math.Sqrt((2*r.ExpFloat64() + math.Pow(r.NormFloat64(), 2)) / 3))
	}
	eachRotated(t, func(t *testing.T, s format.Spec, limit float64) {
		if bits := float64(8*s.Size(1, n)) / n; bits != float64(s.Kind().Rotation().Bits)+0.125 {
			t.Errorf("a value takes %g bits", bits)
		}
		for _, c := range []struct {
			name   string
			values []float32
			cols   int
			limit  float64
		}{
			{"Gaussian", gaussian, n, limit},
			{"Student-t", student, n, 1.1 * limit},
			{"rows of 16", gaussian, 16, limit},
			{"rows of 96", gaussian, 96, limit},
		} {
			got := thereAndBack(s, c.values, c.cols)
			e, m := sample.RelError(got, c.values), slope(got, c.values)
			t.Logf("%s: error %.5f, slope %.5f", c.name, e, m)
			if !(e <= c.limit && math.Abs(m-1) <= 0.001) {
				t.Errorf("%s: the error is over %g, or the slope is not 1", c.name, c.limit)
			}
		}
	})
}

func TestRotatedGroupsWithStructure(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	eachRotated(t, func(t *testing.T, s format.Spec, limit float64) {
		check := func(name string, group []float32, limit float64) {
			got := thereAndBack(s, group, len(group))
			if e, m := sample.RelError(got, group), slope(got, group); !(e <= limit && math.Abs(m-1) <= 0.01) {
				t.Errorf("%s, %d values: error %g and slope %g", name, len(group), e, m)
			}
		}
		for _, n := range []int{16, 32, 64, 128} {
			for at := range n {
				oneHot := make([]float32, n)
				oneHot[at] = float32(math.Ldexp(r.NormFloat64(), r.IntN(200)-100))
				check("one-hot", oneHot, 0.005)
			}
			check("constant", slices.Repeat([]float32{3}, n), 2*limit)
			check("alternating", slices.Repeat([]float32{3, -3}, n/2), 2*limit)
		}

		// The worst case, which the docs quote: the transform gathers it in one value.
		gathered := make([]float32, format.RotatedGroup)
		for i := range gathered {
			gathered[i] = flip(i)
		}
		t.Logf("gathered: error %.3f", sample.RelError(thereAndBack(s, gathered, len(gathered)), gathered))
		check("gathered", gathered, map[int]float64{2: 3.4, 3: 1.3, 4: 0.51, 5: 0.2, 6: 0.08, 8: 0.018}[s.Kind().Rotation().Bits])
	})
}

func TestRotatedZerosAndExtremes(t *testing.T) {
	const n = 240 // Groups of 128 and of 128 with fill.
	eachKernel(t, func(t *testing.T, k kernel) {
		eachRotated(t, func(t *testing.T, s format.Spec, _ float64) {
			zeros := slices.Repeat([]float32{0, math.Float32frombits(signBit), 0}, n/3)
			data := k.encodeRow(s, zeros, 0)
			if slices.Max(data) != 0 || slices.Max(raw.Bytes(k.decodeRow(s, data, n))) != 0 {
				t.Errorf("zeros became % x", data)
			}
			for dtype := range dtypes {
				largest := math.Float32frombits(dtype.Saturation().To)
				for name, sign := range map[string]func(int) float32{
					"constant": func(int) float32 { return 1 }, "gathered": func(i int) float32 { return flip(i % 128) },
					"noise": func(i int) float32 { return float32(int(crc32.ChecksumIEEE([]byte{byte(i)})%3) - 1) },
				} {
					tensor, pieces := make([]byte, n*dtype.Size()), []format.Piece{{Rows: 1, Cols: n}}
					for i := range n {
						store(tensor, dtype, i, sign(i)*largest)
					}
					c := Job{Spec: s, Data: data, Tensor: tensor, DType: dtype, Factor: 1, Terms: 1}
					k.run(&c, pieces)
					c.Decode = true
					k.run(&c, pieces)
					var product float64
					for i := range n {
						product += float64(sign(i)) * float64(load(tensor, dtype, i)) / float64(largest)
					}
					if !(product > n/4 && product <= n) {
						t.Errorf("%s in %v came back with a product of %g", name, dtype, product)
					}
				}
			}
			// What float16 cannot hold is not clamped to what it can.
			if got := k.decodeRow(s, k.encodeRow(s, []float32{1e6}, 0), 1); math.Abs(float64(got[0])/1e6-1) > 0.01 {
				t.Errorf("1e6 became %g", got[0])
			}
		})
	})
}

func TestRotatedRowsHaveLittleFill(t *testing.T) {
	s := mustParse("rot4")
	for cols, want := range map[int]int{1: 10, 16: 10, 17: 18, 48: 28, 64: 34, 65: 44, 96: 52, 97: 66, 128: 66, 129: 76, 300: 160} {
		if got := s.Size(1, cols); got != want {
			t.Errorf("%d values take %d bytes, want %d", cols, got, want)
		}
	}
}

// Other bytes, or other values from them, would need other codec names.
func TestRotatedBytesArePinned(t *testing.T) {
	var values []float32
	for _, name := range []string{"any_bits", "gaussian", "heavy_tail", "huge", "scale_edges", "sparse", "ties", "tiny"} {
		b, err := os.ReadFile("../../../compress/testdata/" + name + ".f32")
		if err != nil {
			t.Fatal(err)
		}
		values = append(values, floatsOf(b)...)
	}
	values = append(values, values[4096:][:75]...) // Groups of 64 and 16.
	eachKernel(t, func(t *testing.T, k kernel) {
		for name, want := range map[string]string{
			"rot2": "8728 fd563c63 80b7f6f2",
			"rot3": "12834 ca570e2e e125784d",
			"rot4": "16940 42f985df e551a449",
			"rot5": "21046 36b0c025 8f86fa79",
			"rot6": "25152 81bfe429 3ebf96dc",
			"rot8": "33364 837d6da1 1f30379c",
		} {
			data := k.encodeRow(mustParse(name), values, 0)
			decoded := raw.Bytes(k.decodeRow(mustParse(name), data, len(values)))
			if got := fmt.Sprintf("%d %08x %08x", len(data), crc32.ChecksumIEEE(data), crc32.ChecksumIEEE(decoded)); got != want {
				t.Errorf("%q: %q, want %s", name, got, want)
			}
		}
	})
}

func TestFMARoundsOnce(t *testing.T) {
	// Each product is just short of half of c's last place, by less than a float64 sum keeps.
	for _, c := range []float32{1, 1 + 0x1p-23, -1 - 0x1p-23, 64 + 0x1p-17} {
		for _, sign := range []float32{1, -1} {
			_, exponent := math.Frexp(float64(c))
			a, b := sign*(1+0x1p-20), float32(math.Ldexp(1-0x1p-20, exponent-25))
			exact := new(big.Float).SetPrec(200).SetFloat64(float64(a) * float64(b))
			if want, _ := exact.Add(exact, big.NewFloat(float64(c))).Float32(); fma(a, b, c) != want {
				t.Errorf("%x*%x + %x is %x, want %x", a, b, c, fma(a, b, c), want)
			}
		}
	}
}
