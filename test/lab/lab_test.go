// Package lab tests "mxcomm lab", and the exchange across its hosts.
package lab

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/testutil/clitest"
	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
)

func TestMain(m *testing.M) { clitest.Main(m) }

func needLab(t *testing.T) { labtest.New(t, lab.Config{Hosts: 3, Rate: 1e9}).Close() }

type report struct {
	Hosts  []lab.Counters
	Stdout []string
}

func (r report) sent() (bytes int64) {
	for _, host := range r.Hosts {
		bytes += host.SentBytes
	}
	return bytes
}

func TestWireBytesAgreeWithTheInterfaces(t *testing.T) {
	needLab(t)
	for _, hosts := range []string{"2", "3"} {
		got := clitest.JSON[report](t, "lab", "--json", "--hosts", hosts, "--rate", "1gbit", "--",
			clitest.Path, "run", "--json", "--steps", "8", "--timeout", "2m",
			"--batch", strings.Repeat(",4096", int(hosts[0]-'0'))[1:], "--dims", strings.Repeat(",512", int(hosts[0]-'0'))[1:])
		var wire int64
		for _, stdout := range got.Stdout {
			var rank struct {
				WireBytes int64 `json:"wire_bytes"`
			}
			if err := json.Unmarshal([]byte(stdout), &rank); err != nil {
				t.Fatalf("%v: %q", err, stdout)
			}
			wire += rank.WireBytes
		}
		ratio := float64(got.sent()) / float64(wire)
		t.Logf("%s hosts: the interfaces sent %.4f times wire_bytes", hosts, ratio)
		if ratio < 1 || ratio > 1.02 {
			t.Errorf("%s hosts: wire_bytes is %d, and the interfaces sent %d", hosts, wire, got.sent())
		}
	}
}

func TestTheDefaultJob(t *testing.T) {
	needLab(t)
	for _, c := range []struct{ dir, want string }{{".", "Each rank runs examples/multinode"}, {t.TempDir(), `Each rank runs "mxcomm run"`}} {
		t.Chdir(c.dir)
		stdout, stderr := clitest.Run(t, "lab", "--json")
		var got report
		if err := json.Unmarshal([]byte(stdout), &got); err != nil || !strings.Contains(stderr, c.want) || got.sent() < 100_000 || got.Stdout[0] == "" {
			t.Errorf("in %s: %v\n%s%s", c.dir, err, stdout, stderr)
		}
	}
}

func TestAnOrdinaryUser(t *testing.T) {
	needLab(t)
	asUser := func(name string, args ...string) *exec.Cmd {
		cmd := exec.Command(name, args...)
		cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/bin:/bin"}
		if os.Getuid() == 0 {
			cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		}
		return cmd
	}
	if output, err := asUser("unshare", "--map-root-user", "--net", "true").CombinedOutput(); err != nil {
		labtest.Lacking(t, fmt.Errorf("users cannot make user namespaces here: %w: %s", err, output))
	}
	output, err := asUser(clitest.Path, "lab", "--hosts", "3", "--rate", "1gbit", clitest.Path, "run", "--steps", "1").CombinedOutput()
	if err != nil || !strings.Contains(string(output), "links 1 Gbit/s") || !strings.Contains(string(output), "\n10.77.0.3 ") {
		t.Errorf("%v\n%s", err, output)
	}
}

func TestNothingOutlivesTheLab(t *testing.T) {
	needLab(t)
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		// Each rank leaves a daemon, which says that it runs and holds the pipe open for as long as it does.
		cmd := exec.Command(clitest.Path, "lab", "--", "sh", "-c", `setsid sh -c 'echo started; exec sleep 600' & sleep 600`)
		pipe, end, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		defer pipe.Close()
		cmd.Stdout, cmd.Stderr = end, end
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		end.Close()
		if err := pipe.SetReadDeadline(time.Now().Add(2 * time.Minute)); err != nil {
			t.Fatal(err)
		}
		lines := bufio.NewScanner(pipe)
		for range 2 {
			if !lines.Scan() || lines.Text() != "started" {
				t.Errorf("got %q, %v", lines.Text(), lines.Err())
			}
		}
		if err := cmd.Process.Signal(signal); err != nil {
			t.Fatal(err)
		}
		for lines.Scan() {
			t.Log(lines.Text())
		}
		if lines.Err() != nil {
			t.Errorf("after %v, processes are left: %v", signal, lines.Err())
		}
		if cmd.Wait() == nil {
			t.Errorf("after %v, the lab reported success", signal)
		}
	}
}

func TestLabRefuses(t *testing.T) {
	clitest.Fail(t, "not a link speed", "lab", "--rate", "100", "true")
	clitest.Fail(t, "1 to 128 hosts", "lab", "--hosts", "0", "true")
	needLab(t)
	clitest.Fail(t, "1 to 512 ranks each", "lab", "--ranks-per-host", "0", "true")
	clitest.Fail(t, `"no-such-program": executable file not found`, "lab", "no-such-program")
	clitest.Fail(t, "exit status 3", "lab", "sh", "-c", "exit 3")
}
