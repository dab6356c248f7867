// Package clitest runs the mxcomm command in tests, as a user would.
package clitest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Path is the command that Main built. Any user may run it.
var Path string

// Main is a TestMain that builds the command first.
func Main(m *testing.M) {
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, "building mxcomm:", err)
		os.Exit(1)
	}
}

func run(m *testing.M) error {
	dir, err := os.MkdirTemp("", "mxcomm-test-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := os.Chmod(dir, 0o755); err != nil {
		return err
	}
	Path = filepath.Join(dir, "mxcomm")
	build := exec.Command("go", "build", "-buildvcs=false", "-o", Path, "github.com/mxcomm/mxcomm/cmd/mxcomm")
	build.Stderr = os.Stderr
	if err := build.Run(); err != nil {
		return err
	}
	m.Run()
	return nil
}

func start(t testing.TB, args []string) (stdout, stderr string, err error) {
	var out, log bytes.Buffer
	cmd := exec.CommandContext(t.Context(), Path, args...)
	cmd.Stdout, cmd.Stderr = &out, &log
	err = cmd.Run()
	return out.String(), log.String(), err
}

// Run runs a command that must succeed.
func Run(t testing.TB, args ...string) (stdout, stderr string) {
	t.Helper()
	stdout, stderr, err := start(t, args)
	if err != nil {
		t.Fatalf("mxcomm %q: %v\n%s", args, err, stderr)
	}
	return stdout, stderr
}

// JSON runs a command whose whole output must be one JSON value.
func JSON[T any](t testing.TB, args ...string) (value T) {
	t.Helper()
	stdout, _ := Run(t, args...)
	if err := json.Unmarshal([]byte(stdout), &value); err != nil {
		t.Fatalf("mxcomm %q: %v\n%s", args, err, stdout)
	}
	return value
}

// Fail runs a command that must print nothing but an error with these words.
func Fail(t testing.TB, words string, args ...string) {
	t.Helper()
	stdout, stderr, err := start(t, args)
	if err == nil || err.Error() != "exit status 1" || stdout != "" || !strings.Contains(stderr, words) {
		t.Errorf("mxcomm %q: want an error with %q, got %v\n%s%s", args, words, err, stdout, stderr)
	}
}
