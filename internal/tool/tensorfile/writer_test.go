package tensorfile

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

func TestWritesWhatNumPyWrites(t *testing.T) {
	for name, shape := range map[string][]int{
		"float32_little.npy": {5, 7}, "vector.npy": {35}, "scalar.npy": {}, "empty.npy": {0, 7}, "raw.f32": {5, 7},
	} {
		path := filepath.Join(t.TempDir(), name)
		w := must(Create(path, shape))
		values := ramp(must(count(shape)))
		for i := len(values) - 1; i >= 0; i-- {
			if err := w.WriteAt(values[i:i+1], int64(i)); err != nil {
				t.Fatal(err)
			}
		}
		wantError(t, w.WriteAt([]float32{1}, int64(len(values))), "cannot write")
		if _, err := os.Stat(path); err == nil {
			t.Errorf("%s exists before Commit", name)
		}
		if err := w.Commit(); err != nil {
			t.Fatal(err)
		}
		w.Abort()
		if got := must(os.ReadFile(path)); !bytes.Equal(got, sample(name)) {
			t.Errorf("%s: got %q", name, got)
		}
	}
}

func TestAbortKeepsTheOldFile(t *testing.T) {
	path := save(t, "a.npy", []byte("old"))
	must(Create(path, []int{3})).Abort()
	if entries := must(os.ReadDir(filepath.Dir(path))); len(entries) != 1 || string(must(os.ReadFile(path))) != "old" {
		t.Errorf("left %v", entries)
	}
}

func TestCreateWritesThroughLinks(t *testing.T) {
	path, link := save(t, "a.f32", []byte("old")), filepath.Join(t.TempDir(), "link.f32")
	if err := os.Symlink(path, link); err != nil {
		t.Fatal(err)
	}
	_, err := Create(link, []int{3}, path)
	wantError(t, err, "it is the input")
	if err := must(Create(link, []int{3})).Commit(); err != nil || len(must(os.ReadFile(path))) != 12 {
		t.Errorf("the link's target was not replaced: %v", err)
	}
}

func TestCreateRefuses(t *testing.T) {
	dir := t.TempDir()
	if err := syscall.Mkfifo(filepath.Join(dir, "pipe.f32"), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{"pipe.f32": "not a regular file", "a.txt": ".npy or .f32", "no/a.npy": "no/a.npy: no such file"} {
		_, err := Create(filepath.Join(dir, name), []int{1})
		wantError(t, err, want)
	}
}
