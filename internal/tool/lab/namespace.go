package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"syscall"
)

// tools are the programs that make and enter namespaces. A Go process cannot
// enter a user namespace itself, because it has several threads.
type tools struct {
	unshare, nsenter, hostname, ip, tc string
	userNamespace                      bool
}

func findTools() (tools, error) {
	if runtime.GOOS != "linux" {
		return tools{}, errors.New("only Linux has them")
	}
	var missing error
	find := func(name, from string) string {
		for _, dir := range []string{"", "/usr/sbin/", "/sbin/"} { // a user's PATH often lacks sbin
			if path, err := exec.LookPath(dir + name); err == nil {
				return path
			}
		}
		missing = fmt.Errorf("the program %s is missing; install the package %s", name, from)
		return ""
	}
	t := tools{
		unshare: find("unshare", "util-linux"), nsenter: find("nsenter", "util-linux"), hostname: find("hostname", "hostname"),
		ip: find("ip", "iproute2"), tc: find("tc", "iproute2"),
		userNamespace: !privileged(),
	}
	return t, missing
}

// privileged asks for capabilities and not the user, since root in a container
// usually lacks them.
func privileged() bool {
	const needed = 1<<12 | 1<<21 // CAP_NET_ADMIN, CAP_SYS_ADMIN
	status, _ := os.ReadFile("/proc/self/status")
	m := regexp.MustCompile(`CapEff:\s*([0-9a-f]+)`).FindSubmatch(status)
	if m == nil {
		return false
	}
	effective, err := strconv.ParseUint(string(m[1]), 16, 64)
	return err == nil && effective&needed == needed
}

// keeper holds a namespace until its standard input closes, as it also does
// when we are killed, and then kills everything else in there, daemons too.
// It refuses to start in its parent's namespace, where that would be everything.
const keeper = `
[ -e /proc/$$/ns/net ] && [ "$3" != "$(readlink /proc/$$/ns/net)" ] || exit
"$1" "$2" || exit
# Without IPv6, an idle link is silent and each host has one address.
{ echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6; } 2>/dev/null
trap '' HUP INT TERM
echo
read -r _
again=1
while [ "$again" ]; do
	again=
	for p in /proc/[0-9]*; do
		[ $p != /proc/$$ ] && [ $p/ns/net -ef /proc/$$/ns/net ] && kill -KILL ${p#/proc/} && again=1
	done
done 2>/dev/null
`

// namespace is a network and host-name namespace, and its keeper.
type namespace struct {
	keeper *exec.Cmd
	hold   io.Closer
}

// newNamespace makes a namespace that owner, if there is one, has rights over.
func (t tools) newNamespace(owner *namespace, hostname string) (*namespace, error) {
	// The keeper goes by process ids in /proc, so they must be our own.
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil, errors.New("/proc does not show this process")
	}
	ours, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return nil, err
	}
	args := []string{"--net", "--uts", "/bin/sh", "-c", keeper, "mxcomm-lab", t.hostname, hostname, ours}
	cmd := exec.Command(t.unshare, args...)
	if owner != nil {
		cmd = t.command(context.Background(), owner, t.unshare, args...)
	} else if t.userNamespace {
		cmd = exec.Command(t.unshare, append([]string{"--map-root-user"}, args...)...)
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // it must outlive a signal to our group
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	hold, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	ready, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	if _, err := ready.Read(make([]byte, 1)); err != nil {
		status := cmd.Wait()
		return nil, fmt.Errorf("%w: %s", status, bytes.TrimSpace(stderr.Bytes()))
	}
	return &namespace{cmd, hold}, nil
}

func (t tools) command(ctx context.Context, n *namespace, name string, args ...string) *exec.Cmd {
	enter := []string{"--target", strconv.Itoa(n.pid()), "--net", "--uts"}
	if t.userNamespace {
		enter = append(enter, "--user", "--preserve-credentials")
	}
	return exec.CommandContext(ctx, t.nsenter, append(append(enter, "--", name), args...)...)
}

func (n *namespace) pid() int { return n.keeper.Process.Pid }

func (n *namespace) close() {
	n.hold.Close()
	_ = n.keeper.Wait() // its status is that of the last comparison
}
