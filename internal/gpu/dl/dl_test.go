package dl

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestBrokenIsNotMissing(t *testing.T) {
	missing, broken := filepath.Join(t.TempDir(), "none.so"), filepath.Join(t.TempDir(), "broken.so")
	if err := os.WriteFile(broken, []byte("no library"), 0o644); err != nil {
		t.Fatal(err)
	}
	if _, _, err := Open(missing, "libmxcomm-none.so.1"); !errors.Is(err, ErrMissing) {
		t.Errorf("got %v, want ErrMissing", err)
	}
	if _, _, err := Open(missing, broken); err == nil || errors.Is(err, ErrMissing) || !strings.Contains(err.Error(), broken) {
		t.Errorf("got %v, want why %s cannot load", err, broken)
	}
	if _, file, err := Open(broken, "libc.so.6"); err != nil || file != "libc.so.6" {
		t.Errorf("got %s, %v; want the library that is already loaded", file, err)
	}
}
