package files

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
)

func zeros(t *testing.T, name string, size int64) string {
	t.Helper()
	path := write(t, name, nil)
	if err := os.Truncate(path, size); err != nil {
		t.Fatal(err)
	}
	return path
}

func needUnnamedFiles(t *testing.T, dir string) {
	t.Helper()
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if err != nil {
		t.Skip("needs a file system with O_TMPFILE:", err)
	}
	file.Close()
}

// startWriting returns once the command is writing a file in dir. The options
// of env set the signals that it inherits, whatever the test's own are.
func startWriting(t *testing.T, dir, envOption string, args ...string) (*exec.Cmd, *bytes.Buffer) {
	t.Helper()
	cmd, log := exec.CommandContext(t.Context(), "env", append([]string{envOption, clitest.Path}, args...)...), new(bytes.Buffer)
	cmd.Stderr = log
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	// The same file at two looks, since the first may be the check of the folder.
	var seen string
	for end := time.Now().Add(30 * time.Second); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", cmd.Process.Pid))
		for _, fd := range open {
			if path, _ := os.Readlink(fd); strings.HasPrefix(path, dir+"/") {
				if path == seen {
					return cmd, log
				}
				seen = path
			}
		}
	}
	t.Fatalf("mxcomm %q wrote nothing", args)
	return nil, nil
}

func TestSignalsLeaveTheOldOutputAndNothingElse(t *testing.T) {
	tensor, bare := zeros(t, "zeros.f32", 64<<30), zeros(t, "zeros.mx4", 17<<28)
	for output, args := range map[string][]string{
		"encode.mx4":  {"encode", "--codec", "mx4:32", tensor},
		"decode.npy":  {"decode", "--codec", "mx4:32", bare},
		"savings.svg": {"savings", tensor, "--chart"},
		"run.npy":     {"run", "--local", "2", "--batch", "4,4", "--dims", "8,8", "--steps", "1000000", "--output"},
	} {
		for signal, polite := range map[syscall.Signal]bool{
			syscall.SIGHUP: true, syscall.SIGINT: true, syscall.SIGTERM: true, syscall.SIGQUIT: false, syscall.SIGKILL: false,
		} {
			t.Run(output+" "+signal.String(), func(t *testing.T) {
				path := write(t, output, []byte("old"))
				if !polite {
					needUnnamedFiles(t, filepath.Dir(path))
				}
				cmd, log := startWriting(t, filepath.Dir(path), "--default-signal", append(args, path)...)
				if err := cmd.Process.Signal(signal); err != nil {
					t.Fatal(err)
				}
				err := cmd.Wait()
				if polite && (cmd.ProcessState.ExitCode() != 1 || !strings.Contains(log.String(), signal.String())) {
					t.Errorf("it ended with %v: %s", err, log)
				}
				if left, _ := os.ReadDir(filepath.Dir(path)); len(left) != 1 || string(read(t, path)) != "old" {
					t.Errorf("it left %v", left)
				}
			})
		}
	}
}

func TestNohupStillIgnoresHangups(t *testing.T) {
	dir := t.TempDir()
	cmd, log := startWriting(t, dir, "--ignore-signal=HUP", "savings", zeros(t, "zeros.f32", 64<<30), "--chart", filepath.Join(dir, "a.svg"))
	for _, signal := range []os.Signal{syscall.SIGHUP, syscall.SIGTERM} {
		if err := cmd.Process.Signal(signal); err != nil {
			t.Fatal(err)
		}
		time.Sleep(100 * time.Millisecond)
	}
	if err := cmd.Wait(); !strings.Contains(log.String(), "terminated") {
		t.Errorf("it ended with %v: %s", err, log)
	}
}
