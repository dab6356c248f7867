// Package labtest makes a lab for a test.
package labtest

import (
	"errors"
	"os"
	"testing"

	"github.com/mxcomm/mxcomm/internal/tool/lab"
)

// New returns a lab that ends with the test, or calls Lacking.
func New(t testing.TB, cfg lab.Config) *lab.Lab {
	t.Helper()
	l, err := lab.New(t.Context(), cfg)
	if errors.Is(err, lab.ErrUnavailable) {
		Lacking(t, err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return l
}

// Lacking skips a test that this machine cannot run, or fails it if
// MXCOMM_TEST_STRICT is 1.
func Lacking(t testing.TB, reason error) {
	t.Helper()
	if os.Getenv("MXCOMM_TEST_STRICT") == "1" {
		t.Fatal(reason)
	}
	t.Skip(reason)
}
