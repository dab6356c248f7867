package lab_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/tool/lab"
	"github.com/mxcomm/mxcomm/internal/tool/lab/labtest"
)

const payload = 2_500_000

// As a rank, the test binary sends the payload to rank 0.
func TestMain(m *testing.M) {
	if os.Getenv("LAB_TEST_RANK") == "" {
		os.Exit(m.Run())
	}
	if err := gather(net.JoinHostPort(os.Getenv("MASTER_ADDR"), os.Getenv("MASTER_PORT"))); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func gather(addr string) error {
	if os.Getenv("RANK") != "0" {
		for range 3000 {
			if conn, err := net.Dial("tcp", addr); err == nil {
				defer conn.Close()
				_, err = conn.Write(make([]byte, payload))
				return err
			}
			time.Sleep(20 * time.Millisecond)
		}
		return fmt.Errorf("%s never answered", addr)
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	world, err := strconv.Atoi(os.Getenv("WORLD_SIZE"))
	if err != nil {
		return err
	}
	for range world - 1 {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		if _, err := io.CopyN(io.Discard, conn, payload); err != nil {
			return err
		}
	}
	return nil
}

func TestLinksAreShapedAndCounted(t *testing.T) {
	for _, hosts := range []int{2, 4} {
		l := labtest.New(t, lab.Config{Hosts: hosts, Rate: 100e6})
		start := time.Now()
		err := l.Run(t.Context(), lab.Job{Command: []string{os.Args[0]}, RanksPerHost: 1, Env: []string{"LAB_TEST_RANK=1"}, Stderr: os.Stderr})
		if err != nil {
			t.Fatal(err)
		}
		// Load only makes this slower. With four hosts, the limit is the switch's port to host 0.
		total := int64(hosts-1) * payload
		if rate := 8 * float64(total) / time.Since(start).Seconds(); rate > 110e6 {
			t.Errorf("%d hosts: %.0f bit/s crossed a link of 100 Mbit/s", hosts, rate)
		}
		counters, err := l.Counters()
		if err != nil {
			t.Fatal(err)
		}
		if got := counters[0]; got.ReceivedBytes < total || got.ReceivedBytes > total*13/10 || got.SentBytes > total/10 || counters[1].SentBytes < payload {
			t.Errorf("%d hosts: counters %+v after host 0 received %d bytes", hosts, counters, total)
		}
	}
}

func TestRanksKnowTheirPlace(t *testing.T) {
	l := labtest.New(t, lab.Config{Hosts: 2})
	var outputs [4]bytes.Buffer
	err := l.Run(t.Context(), lab.Job{
		Command:      []string{"sh", "-c", `echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $(hostname) ${#MXCOMM_SECRET} "$0"`, "a  $b"},
		RanksPerHost: 2,
		Stdout:       func(rank int) io.Writer { return &outputs[rank] },
	})
	if err != nil {
		t.Fatal(err)
	}
	for rank := range outputs {
		if got, want := outputs[rank].String(), fmt.Sprintf("%d %d 4 10.77.0.1 10.77.0.%d 26 a  $b\n", rank, rank%2, 1+rank/2); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAFailedRankEndsTheJob(t *testing.T) {
	l := labtest.New(t, lab.Config{Hosts: 2})
	err := l.Run(t.Context(), lab.Job{Command: []string{"sh", "-c", `[ $RANK = 1 ] && exit 7; sleep 1000`}, RanksPerHost: 1})
	if err == nil || !strings.Contains(err.Error(), "rank 1 on 10.77.0.2: exit status 7") {
		t.Errorf("got %v", err)
	}
}
