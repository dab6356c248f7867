package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestWithAndWithoutUnnamedFiles(t *testing.T) {
	system := unnamed
	t.Cleanup(func() { unnamed = system })
	for _, unnamed = range []func(string) (*os.File, error){system, func(string) (*os.File, error) { return nil, errors.ErrUnsupported }} {
		for _, want := range []string{"old", "new"} {
			path := filepath.Join(t.TempDir(), "output")
			if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
				t.Fatal(err)
			}
			f, err := Replace(path)
			if err != nil {
				t.Fatal(err)
			}
			if _, err = f.Write([]byte("new")); err == nil && want == "new" {
				err = f.CloseAtomicallyReplace()
			}
			cleaned := f.Cleanup()
			got, err1 := os.ReadFile(path)
			info, err2 := os.Stat(path)
			all, err3 := os.ReadDir(filepath.Dir(path))
			if err := errors.Join(err, cleaned, err1, err2, err3); err != nil {
				t.Fatal(err)
			}
			if string(got) != want || info.Mode().Perm() != 0o600 || len(all) != 1 {
				t.Errorf("got %q with mode %v among %v, want %q", got, info.Mode(), all, want)
			}
		}
	}
}
