package files

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/internal/codec/delta"
	"github.com/mxcomm/mxcomm/internal/codec/format"
	"github.com/mxcomm/mxcomm/internal/raw"
	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

type change struct {
	Tensor, DType  string
	Whole          string `json:"sent_whole"`
	Values         int
	Compared       int     `json:"compared_values"`
	Changed        int     `json:"changed_values"`
	Raw            int     `json:"raw_bytes"`
	Encoded        int     `json:"encoded_bytes"`
	Share          float64 `json:"changed_share"`
	Bits           float64 `json:"bits_per_value"`
	RawSeconds     float64 `json:"raw_seconds"`
	Ratio, Seconds float64
}

type changes struct {
	Tensors []change
	Total   change
}

func since(t *testing.T, args ...string) changes {
	t.Helper()
	return clitest.JSON[changes](t, append([]string{"savings", "--json", "--since"}, args...)...)
}

type stored struct {
	name, dtype string
	shape       []int
	data        []byte
}

func checkpoint(t *testing.T, tensors ...stored) string {
	entries, data := map[string]any{}, []byte{}
	for _, s := range tensors {
		entries[s.name] = map[string]any{"dtype": s.dtype, "shape": s.shape, "data_offsets": []int{len(data), len(data) + len(s.data)}}
		data = append(data, s.data...)
	}
	header, err := json.Marshal(entries)
	if err != nil {
		t.Fatal(err)
	}
	return write(t, "model.safetensors", append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), data...))
}

func TestSinceCountsTheBytesOfOneMessage(t *testing.T) {
	const count = 300_000 // The command reads this in two parts.
	r := rand.New(rand.NewPCG(1, 2))
	var master [2][]float32
	var rounded [2][]uint16
	for range count {
		w := 0.03 * r.NormFloat64()
		for i, x := range []float32{float32(w), float32(w + 3e-5*r.NormFloat64())} {
			bits := math.Float32bits(x)
			master[i], rounded[i] = append(master[i], x), append(rounded[i], uint16((bits+0x7FFF+bits>>16&1)>>16))
		}
	}
	want := func(dtype format.DType, old, values []byte) change {
		c := change{Values: count, Compared: count, Raw: len(values)}
		for i := 0; i < len(values); i += dtype.Size() {
			if !bytes.Equal(old[i:][:dtype.Size()], values[i:][:dtype.Size()]) {
				c.Changed++
			}
		}
		c.Encoded = delta.Encode(make([]byte, delta.Bound(count, dtype)), values, bytes.Clone(old), dtype)
		c.Share, c.Bits, c.Ratio = float64(c.Changed)/count, 8*float64(c.Encoded)/count, float64(c.Raw)/float64(c.Encoded)
		c.RawSeconds, c.Seconds = float64(c.Raw)/1000, float64(c.Encoded)/1000
		return c
	}
	var paths [2]string
	for i := range paths {
		shape := []int{3, count / 3}
		paths[i] = checkpoint(t, stored{"f32", "F32", shape, raw.Bytes(master[i])},
			stored{"bf16", "BF16", shape, raw.Bytes(rounded[i])}, stored{"f16", "F16", shape, raw.Bytes(rounded[i])})
	}
	index := paths[0] + ".index.json"
	if err := os.WriteFile(index, []byte(`{"weight_map": {"bf16": "model.safetensors"}}`), 0o600); err != nil {
		t.Fatal(err)
	}
	narrow := want(format.BFloat16, raw.Bytes(rounded[0]), raw.Bytes(rounded[1]))
	for _, c := range []struct {
		args []string
		want change
	}{
		{[]string{paths[0], "--tensor", "f32"}, want(format.Float32, raw.Bytes(master[0]), raw.Bytes(master[1]))},
		{[]string{paths[0], "--tensor", "f16"}, want(format.Float16, raw.Bytes(rounded[0]), raw.Bytes(rounded[1]))},
		{[]string{index, "--tensor", "b*"}, narrow},
		{[]string{paths[0], "--tensor", "f32", "--cast", "bfloat16"}, narrow},
	} {
		if got := since(t, append(c.args, "--link", "8000bit", paths[1])...); len(got.Tensors) != 1 || got.Total != c.want {
			t.Errorf("%v: got %+v, want %+v", c.args[1:], got, c.want)
		}
	}
}

func TestSinceSaysWhatIsSentWhole(t *testing.T) {
	data, eight := bytes.Repeat([]byte{0x3C}, 32), []int{8}
	old := checkpoint(t, stored{"same", "F32", eight, data}, stored{"shape", "F32", []int{2, 4}, data}, stored{"type", "BF16", eight, data[:16]},
		stored{"int", "I32", eight, data}, stored{"double", "F64", []int{4}, data}, stored{"empty", "F32", []int{0}, nil}, stored{"gone", "F32", eight, data})
	next := checkpoint(t, stored{"same", "F32", eight, data}, stored{"shape", "F32", []int{4, 2}, data}, stored{"type", "F32", eight, data},
		stored{"int", "I32", eight, data}, stored{"double", "F64", []int{4}, data}, stored{"empty", "F32", []int{0}, nil}, stored{"added", "F32", eight, data})
	want := map[string]string{
		"shape": "its shape was [2 4]", "type": "its type was bfloat16", "added": "it is new",
		"int": "delta does not read int32", "double": "delta does not read float64",
	}
	got := since(t, old, next)
	for _, c := range got.Tensors {
		if c.Whole != want[c.Tensor] || c.Whole != "" && (c.Encoded != 32 || c.Compared != 0) {
			t.Errorf("got %+v", c)
		}
	}
	if c := got.Total; len(got.Tensors) != 7 || c.Raw != 6*32 || c.Encoded != 5*32+delta.Unchanged(8) || c.Compared != 8 || c.Changed != 0 {
		t.Errorf("the total is %+v", c)
	}
	// A cast leaves only the shape, the new tensor and the integers.
	if c := since(t, old, "--cast", "bf16", next).Total; c.Compared != 8+8+4 || c.Changed != 0 || c.Raw != 4*16+8+32 {
		t.Errorf("after a cast the total is %+v", c)
	}
	stdout, stderr := clitest.Run(t, "savings", "--since", old, next, "--link", "1kbit")
	for _, words := range []string{"sent whole: it is new", "5 of 7 tensors", "1.536 s", "1.44 s", "1.07x", `1, such as "gone"`} {
		if !strings.Contains(stdout+stderr, words) {
			t.Errorf("the report lacks %s:\n%s%s", words, stdout, stderr)
		}
	}
}

func TestSinceMatchesLoneTensorsInEveryForm(t *testing.T) {
	for _, pair := range [][2]string{{"float32_big.npy", "float32_little.npy"}, {"float16_little.npy", "float16_big.npy"}, {"stored.npz", "compressed.npz"}} {
		if c := since(t, samples+pair[0], samples+pair[1]).Total; c.Compared == 0 || c.Changed != 0 {
			t.Errorf("%v: got %+v", pair, c)
		}
	}
}

func TestSinceRefuses(t *testing.T) {
	good := samples + "vector.npy"
	for _, flag := range []string{"codec=bf16", "max-error=1%", "flat=true", "chart=a.svg", "topology=a", "ranks=2", "ranks-per-host=1", "collective=all-gather", "device=cpu"} {
		name, _, _ := strings.Cut(flag, "=")
		clitest.Fail(t, "--"+name+" does not go with --since", "savings", "--since", good, "--"+flag, good)
	}
	for want, args := range map[string][]string{
		"--cast needs --since": {"--cast", "bfloat16", good},
		"only bfloat16":        {"--since", good, "--cast", "int8", good},
		"not 3":                {"--since", good, good, good},
		"NEW is missing":       {"--since", good},
		"the old checkpoint":   {"--since=", good},
		"--since: stat":        {"--since", samples + "missing", good},
		"it is a pickle":       {"--since", good, samples + "zip.pt"},
		"holds no tensor":      {"--since", good, checkpoint(t)},
		"matches no tensor":    {"--since", good, "--tensor", "x", good},
		"not a link speed":     {"--since", good, "--link", "100", good},
	} {
		clitest.Fail(t, want, append([]string{"savings"}, args...)...)
	}
}
