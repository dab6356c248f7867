// Package labtest makes a lab for a test.
package labtest

import (
	"errors"
	"os"
	"testing"

	"github.com/mxcomm/mxcomm/internal/lab"
)

// New returns a lab that ends with the test. On a machine that cannot make one
// it skips the test, or fails it if MXCOMM_TEST_STRICT is 1.
func New(t testing.TB, cfg lab.Config) *lab.Lab {
	t.Helper()
	l, err := lab.New(t.Context(), cfg)
	if errors.Is(err, lab.ErrUnavailable) && os.Getenv("MXCOMM_TEST_STRICT") != "1" {
		t.Skip(err)
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(l.Close)
	return l
}
