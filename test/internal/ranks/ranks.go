//go:build unix

// Package ranks runs a test's ranks as real processes: copies of the test
// binary, each running one of the test's programs and reporting on a pipe.
package ranks

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/transport"
)

const programVariable = "MXCOMM_TEST_PROGRAM"

// Hang is how long a test waits for an event before it calls the wait a hang.
const Hang = 2 * time.Minute

// Event is a line of a rank's report.
type Event struct {
	Name    string
	At      time.Time
	Value   json.RawMessage
	Text    string           // of the error that ended the program
	Failure *transport.Error // in that error, if any
}

// Main is a suite's TestMain. In a rank's process it runs the program.
func Main(m *testing.M, programs map[string]func() error) {
	name := os.Getenv(programVariable)
	if name == "" {
		os.Exit(m.Run())
	}
	go func() {
		// A rank ends with its test, however that ends.
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			orders <- slices.Clone(lines.Bytes())
		}
		os.Exit(3)
	}()
	ReportError("end", programs[name]())
}

var orders = make(chan []byte, 16)

// Await waits, in a rank, for the test's next Tell. value may be nil.
func Await(value any) {
	if order := <-orders; value != nil {
		must(json.Unmarshal(order, value))
	}
}

// Report sends the test an event.
func Report(name string, value any) {
	b, err := json.Marshal(value)
	must(err)
	must(json.NewEncoder(os.Stdout).Encode(Event{Name: name, At: time.Now(), Value: b}))
}

// ReportError sends the test an event that holds err, which may be nil.
func ReportError(name string, err error) {
	e := Event{Name: name, At: time.Now()}
	if err != nil {
		e.Text = err.Error()
		errors.As(err, &e.Failure)
	}
	must(json.NewEncoder(os.Stdout).Encode(e))
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// Process is a running rank.
type Process struct {
	t      testing.TB
	cmd    *exec.Cmd
	stdin  io.Writer
	events chan Event
}

// Start runs a program with env and none of the launchers' or mxcomm's variables.
func Start(t testing.TB, program string, env ...string) *Process {
	return StartCommand(t, exec.Command(Self(t)), program, env...)
}

// Self is the path of the test binary.
func Self(t testing.TB) string {
	path, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// CleanEnv is the environment without anything that Join reads.
func CleanEnv() []string {
	return slices.DeleteFunc(os.Environ(), func(v string) bool {
		return slices.ContainsFunc([]string{"MXCOMM_", "RANK=", "LOCAL_", "WORLD_SIZE=", "MASTER_", "SLURM_", "OMPI_", "PMIX_", "TORCHELASTIC_"},
			func(prefix string) bool { return strings.HasPrefix(v, prefix) })
	})
}

// StartCommand is Start for a command that ends up running Self.
func StartCommand(t testing.TB, cmd *exec.Cmd, program string, env ...string) *Process {
	t.Helper()
	cmd.Env = slices.Concat(CleanEnv(), env, []string{programVariable + "=" + program, "GORACE=halt_on_error=1 atexit_sleep_ms=0"})
	cmd.Stderr = os.Stderr
	stdin, err := cmd.StdinPipe()
	if err != nil {
		t.Fatal(err)
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	p := &Process{t: t, cmd: cmd, stdin: stdin, events: make(chan Event, 256)}
	go func() {
		defer close(p.events)
		for lines := json.NewDecoder(stdout); ; {
			var e Event
			if lines.Decode(&e) != nil {
				return
			}
			p.events <- e
		}
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // it has usually ended
		_ = cmd.Wait()
	})
	return p
}

// Env places a rank in a job on loopback.
func Env(rank, size, port int, more ...string) []string {
	return append([]string{
		fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", size), "MASTER_ADDR=127.0.0.1", fmt.Sprint("MASTER_PORT=", port),
	}, more...)
}

// Job starts all ranks of a job.
func Job(t testing.TB, program string, size, port int, env ...string) []*Process {
	t.Helper()
	job := make([]*Process, size)
	for rank := range job {
		job[rank] = Start(t, program, Env(rank, size, port, env...)...)
	}
	return job
}

// Next returns the rank's next event, which must have the given name.
func (p *Process) Next(name string) Event {
	p.t.Helper()
	e, ok := p.Within(Hang)
	if !ok {
		p.Signal(syscall.SIGQUIT) // prints its stacks
		time.Sleep(time.Second)
		p.t.Fatalf("process %d hangs before %q", p.cmd.Process.Pid, name)
	}
	if e.Name != name {
		p.t.Fatalf("got the event %q (%s), want %q", e.Name, e.Text, name)
	}
	return e
}

// Within returns the rank's next event, if it comes in time.
func (p *Process) Within(limit time.Duration) (Event, bool) {
	select {
	case e, ok := <-p.events:
		if !ok {
			e = Event{Name: "exit", Text: "the process ended"}
		}
		return e, true
	case <-time.After(limit):
		return Event{}, false
	}
}

// Read stores the value of the next event, which must have the given name.
func (p *Process) Read(name string, value any) {
	p.t.Helper()
	if err := json.Unmarshal(p.Next(name).Value, value); err != nil {
		p.t.Fatal(err)
	}
}

// Succeeds waits for the programs to end, without an error.
func Succeeds(job ...*Process) {
	for _, p := range job {
		p.t.Helper()
		if e := p.Next("end"); e.Text != "" {
			p.t.Errorf("process %d: %s", p.cmd.Process.Pid, e.Text)
		}
	}
}

// Fails waits for the program to end with an error that has every one of words.
func (p *Process) Fails(words ...string) Event {
	p.t.Helper()
	e := p.Next("end")
	for _, word := range words {
		if !strings.Contains(e.Text, word) {
			p.t.Errorf("the error %q lacks %q", e.Text, word)
		}
	}
	return e
}

// Tell ends the rank's next Await.
func (p *Process) Tell(value any) {
	p.t.Helper()
	if err := json.NewEncoder(p.stdin).Encode(value); err != nil {
		p.t.Fatal(err)
	}
}

// Signal signals the rank's process. A SIGSTOP has taken effect when it returns.
func (p *Process) Signal(sig syscall.Signal) {
	p.t.Helper()
	err := p.cmd.Process.Signal(sig)
	if err == nil && sig == syscall.SIGSTOP {
		_, err = syscall.Wait4(p.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
	}
	if err != nil {
		p.t.Fatal(err)
	}
}
