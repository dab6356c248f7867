package tensorfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const goodIndex = `{
  "metadata": {"total_size": 214},
  "weight_map": {"f16": "one.safetensors", "größe": "sub/two.safetensors", "f32": "./one.safetensors"}
}`

// checkpoint puts an index beside shards, of which one links out of the folder.
func checkpoint(t *testing.T, name, index string) string {
	t.Helper()
	path := save(t, name, []byte(index))
	dir := filepath.Dir(path)
	if err := errors.Join(
		os.Symlink(save(t, "blob", sample("model.safetensors")), filepath.Join(dir, "one.safetensors")),
		os.Mkdir(filepath.Join(dir, "sub"), 0o700),
		os.WriteFile(filepath.Join(dir, "sub/two.safetensors"), safetensors(`{"größe":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}}`, 4), 0o600),
		os.WriteFile(filepath.Join(dir, "short.safetensors"), sample("model.safetensors")[:600], 0o600),
		os.WriteFile(filepath.Join(dir, "pickle.bin"), sample("zip.pt"), 0o600),
	); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestAnIndexReadsAsOneFile(t *testing.T) {
	for name, text := range map[string]string{
		"model.safetensors.index.json": goodIndex,
		"no suffix":                    "\n" + goodIndex,
		"windows.JSON":                 "\ufeff" + strings.ReplaceAll(goodIndex, "\n", "\r\n"),
		"utf-16.txt":                   must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(goodIndex)),
	} {
		f := open(t, checkpoint(t, name, text))
		var names []string
		for _, tensor := range f.Tensors() {
			names = append(names, tensor.Name)
		}
		tensor, values := must(f.Pick("f32")), make([]float32, 35)
		if err := tensor.ReadAt(values, 0); err != nil || !slices.Equal(values, ramp(35)) ||
			!slices.Equal(names, []string{"f16", "größe", "f32"}) || len(f.Paths()) != 3 {
			t.Errorf("%s: got %q from %q, with %v, %v", name, names, f.Paths(), values, err)
		}
		f.Close()
		wantError(t, tensor.ReadAt(values, 0), "closed")
	}
}

func TestBadIndexes(t *testing.T) {
	for text, want := range map[string]string{
		``:                                           "truncated or not JSON",
		goodIndex[:60]:                               "not JSON, at line 3",
		goodIndex + goodIndex:                        "not JSON, at line 4",
		`{"architectures": ["GPT2"]}`:                `lacks the object "weight_map"`,
		`[]`:                                         `lacks the object "weight_map"`,
		`{"weight_map": ["a"]}`:                      `lacks the object "weight_map"`,
		`{"weight_map": {"a": 1}}`:                   `"a" has no file name`,
		`{"weight_map": {"a": null}}`:                `"a" has no file name`,
		`{"weight_map": {"a": "gone"}}`:              `shard "gone" is missing`,
		`{"weight_map": {"a": "sub/../../x"}}`:       "outside its own folder",
		`{"weight_map": {"a": "/x"}}`:                "outside its own folder",
		`{"weight_map": {"a": "sub"}}`:               "not a regular file",
		`{"weight_map": {"a": "index.json"}}`:        "unknown format",
		`{"weight_map": {"a": "pickle.bin"}}`:        "pickle",
		`{"weight_map": {"a": "short.safetensors"}}`: "short.safetensors: truncated",
		`{"weight_map": {"a": "one.safetensors"}}`:   "has none of that name",
		`{"weight_map": {"a": "x", "a": "y"}}`:       `two tensors are named "a"`,
		"version https://git-lfs.github.com/spec/v1": "git lfs pull",
	} {
		_, err := Open(checkpoint(t, "index.json", text))
		wantError(t, err, want)
	}
}

// FuzzIndex holds what parseIndex accepts to distinct names, in files under the
// index's folder, that survive being written and read again.
func FuzzIndex(f *testing.F) {
	f.Add([]byte(goodIndex))
	f.Add([]byte("\xff\xfe{\x00}\x00"))
	f.Add([]byte("\ufeff" + `{"weight_map": {"a": "x/../y", "b": "../z"}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, err := parseIndex(bytes.NewReader(data))
		if err != nil {
			return
		}
		shards := map[string]string{}
		for _, e := range entries {
			if path := filepath.Join("/folder", e.shard); filepath.IsAbs(e.shard) || !strings.HasPrefix(path+"/", "/folder/") {
				t.Fatalf("accepted %q", e.shard)
			}
			shards[e.tensor] = e.shard
		}
		again, err := parseIndex(bytes.NewReader(must(json.Marshal(map[string]any{"weight_map": shards}))))
		if err != nil || len(again) != len(entries) || slices.ContainsFunc(again, func(e indexEntry) bool { return shards[e.tensor] != e.shard }) {
			t.Fatalf("%q came back as %q, %v", entries, again, err)
		}
	})
}
