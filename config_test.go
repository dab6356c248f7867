package mxcomm

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// setEnv leaves only the given variables, which are separated by "|", of those that Join reads.
func setEnv(t *testing.T, variables string) {
	for _, v := range os.Environ() {
		name, _, _ := strings.Cut(v, "=")
		for _, prefix := range []string{"MXCOMM_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "SLURM_", "OMPI_", "PMIX_", "TORCHELASTIC_"} {
			if strings.HasPrefix(name, prefix) {
				t.Setenv(name, "")
			}
		}
	}
	for v := range strings.SplitSeq(variables, "|") {
		if name, value, ok := strings.Cut(v, "="); ok {
			t.Setenv(name, value)
		}
	}
}

func TestPlaceInTheJob(t *testing.T) {
	const plain, torchrun = "RANK=1|WORLD_SIZE=4|", "RANK=1|WORLD_SIZE=4|TORCHELASTIC_RUN_ID=id|MASTER_ADDR=head|"
	const slurm = "SLURM_PROCID=2|SLURM_NTASKS=8|SLURM_JOB_ID=77|SLURM_STEP_ID=0|"
	for _, c := range []struct {
		cfg       Config
		env, want string
	}{
		{env: plain, want: "1/4 127.0.0.1:29500 "},
		{env: "RANK= 1\r|WORLD_SIZE=04 |MASTER_ADDR= head\r|MASTER_PORT=5 ", want: "1/4 head:5 "},
		{env: plain + "MASTER_ADDR=head:5", want: "1/4 head:5 "},
		{env: plain + "MASTER_ADDR=fd00::1", want: "1/4 [fd00::1]:29500 "},
		{env: plain + "MASTER_ADDR=[fd00::1]|MASTER_PORT=5", want: "1/4 [fd00::1]:5 "},
		{env: plain + "MASTER_ADDR=head|LOCAL_WORLD_SIZE=4", want: "1/4 head:29500 "},
		{env: torchrun + "MASTER_PORT=29500|LOCAL_WORLD_SIZE=2", want: "1/4 head:30500 id"},
		{env: torchrun + "MASTER_PORT=65000|LOCAL_WORLD_SIZE=4", want: "1/4 127.0.0.1:64000 id"},
		{env: torchrun + "MXCOMM_SEED=other:5|MXCOMM_JOB=name", want: "1/4 other:5 name"},
		{env: slurm + "SLURM_STEP_NODELIST=gpu[03-05,09],cpu1", want: "2/8 gpu03:22873 77.0"},
		{env: slurm + "SLURM_JOB_NODELIST=r[1,2]n[7-9]|SLURM_STEP_NUM_TASKS=3|MASTER_PORT=5", want: "2/3 r1n7:5 77.0"},
		{env: slurm + "SLURM_STEP_NODELIST=gpu03|SLURM_STEP_NUM_NODES=1|MASTER_PORT=5", want: "2/8 127.0.0.1:5 77.0"},
		{env: slurm + plain, want: "1/4 127.0.0.1:29500 "},
		{env: slurm + "OMPI_COMM_WORLD_RANK=5|OMPI_COMM_WORLD_SIZE=6|MASTER_ADDR=head", want: "5/6 head:29500 "},
		{cfg: Config{WorldSize: 2, Seed: "a:1", Job: "j"}, env: plain, want: "0/2 a:1 j"},
		{cfg: Config{Rank: 3}, env: plain, want: "3/4 127.0.0.1:29500 "},
	} {
		t.Run("", func(t *testing.T) {
			setEnv(t, c.env)
			s, err := c.cfg.resolve()
			if got := fmt.Sprintf("%d/%d %s %s", s.Rank, s.WorldSize, s.Seed, s.Job); err != nil || got != c.want {
				t.Errorf("%q: got %q, %v; want %q", c.env, got, err, c.want)
			}
		})
	}
}

func TestOtherSettings(t *testing.T) {
	setEnv(t, "RANK=5|LOCAL_RANK=1|WORLD_SIZE=8|MXCOMM_TIMEOUT=90 S|MXCOMM_INSECURE=True|MXCOMM_LOG=Warning|MXCOMM_METRICS_ADDR=9100|MXCOMM_DATA_PORT=7000|MXCOMM_DATA_ADDR=[::1]|MXCOMM_CACHE= 1.5 gib")
	s, err := Config{}.resolve()
	if err != nil || s.Timeout != 90*time.Second || s.JoinTimeout != s.Timeout || !s.Insecure ||
		s.MetricsAddr != "127.0.0.1:9101" || s.dataPort != 7001 || s.CacheBytes != 3<<29 || s.dataAddr.String() != "::1" ||
		s.Logger.Enabled(t.Context(), slog.LevelInfo) || !s.Logger.Enabled(t.Context(), slog.LevelWarn) {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestOneRankNeedsNoNetworkAndSaysNothing(t *testing.T) {
	setEnv(t, "RANK=0|WORLD_SIZE=1|MASTER_ADDR=not an address")
	if s, err := (Config{}).resolve(); err != nil || s.MetricsAddr != "" || s.Logger.Enabled(t.Context(), slog.LevelError) {
		t.Errorf("got %+v, %v", s, err)
	}
	g, err := Join(t.Context(), Config{})
	if err != nil {
		t.Fatal(err)
	}
	if err := errors.Join(g.Barrier(t.Context()), g.Close(), g.Close()); err != nil {
		t.Fatal(err)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	blank, junk := filepath.Join(t.TempDir(), "blank"), filepath.Join(t.TempDir(), "junk")
	if err := errors.Join(os.WriteFile(blank, []byte("\r\n"), 0o600), os.WriteFile(junk, []byte("junk"), 0o600)); err != nil {
		t.Fatal(err)
	}
	const ok = "RANK=0|WORLD_SIZE=2|"
	for env, want := range map[string]string{
		"":                       "set RANK and WORLD_SIZE",
		"RANK=0":                 "set WORLD_SIZE",
		"RANK=one|WORLD_SIZE=2":  `RANK is "one"`,
		"RANK=0|WORLD_SIZE=-2":   `WORLD_SIZE is "-2"`,
		"RANK=2|WORLD_SIZE=2":    "from 0 to 1",
		"RANK=0|WORLD_SIZE=5000": "from 1 to 4096",

		ok + "MASTER_PORT=0":                        `MASTER_PORT is "0"`,
		ok + "MASTER_ADDR=a:1|MASTER_PORT=2":        "give the port once",
		ok + "MASTER_ADDR=tcp://a:1":                "bare host name",
		ok + "MASTER_ADDR=tcp://a":                  "bare host name",
		ok + "LOCAL_WORLD_SIZE=1":                   "set MASTER_ADDR",
		ok + "MXCOMM_TIMEOUT=30":                    "with its unit",
		ok + "MXCOMM_JOIN_TIMEOUT=-1s":              "MXCOMM_JOIN_TIMEOUT",
		ok + "MXCOMM_INSECURE=maybe":                "MXCOMM_INSECURE",
		ok + "MXCOMM_CACHE=1,5GB":                   "MXCOMM_CACHE",
		ok + "MXCOMM_LOG=loud":                      "MXCOMM_LOG",
		ok + "MXCOMM_METRICS_ADDR=localhost":        "MXCOMM_METRICS_ADDR",
		ok + "MXCOMM_DATA_ADDR=nothing0":            "nor an interface",
		ok + "MXCOMM_SECRET_FILE=" + blank:          "must hold",
		ok + "MXCOMM_SECRET_FILE=" + blank + ".not": "no such file",
		ok + "MXCOMM_TLS_CERT=" + junk:              "all three",
		ok + "MXCOMM_TLS_CERT=" + junk + "|MXCOMM_TLS_KEY=" + junk + "|MXCOMM_TLS_CA=" + junk: "PEM",
	} {
		t.Run("", func(t *testing.T) {
			setEnv(t, env)
			if _, err := (Config{}).resolve(); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%q: got %v, want %q in it", env, err, want)
			}
		})
	}
}
