package mxcomm

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"net"
	"regexp"
	"strconv"
	"strings"
)

// ErrNoRank is in the chain of Join's error when neither the Config nor a launcher gives this process a rank.
var ErrNoRank = errors.New("this process has no rank: set RANK and WORLD_SIZE, with MASTER_ADDR and MASTER_PORT, or start it with torchrun, srun or mpirun")

const (
	defaultPort = 29500
	// torchrunOffset moves the seed off the port of PyTorch's store, and off the
	// next few, which other jobs on the host tend to take.
	torchrunOffset = 1000
	// Slurm and Open MPI set no port, so it comes from the job's name. The range
	// lies below the ports that Linux hands out by itself.
	firstJobPort, jobPorts = 20000, 9000
)

// launcher names the variables that one way of starting ranks sets.
type launcher struct {
	rank, localRank string
	size, job       []string
	localSize       string
}

// launchers is innermost first: torchrun and mpirun both run inside Slurm jobs.
var launchers = []launcher{
	{rank: "RANK", localRank: "LOCAL_RANK", size: []string{"WORLD_SIZE"}, localSize: "LOCAL_WORLD_SIZE", job: []string{"TORCHELASTIC_RUN_ID"}},
	{rank: "OMPI_COMM_WORLD_RANK", localRank: "OMPI_COMM_WORLD_LOCAL_RANK", size: []string{"OMPI_COMM_WORLD_SIZE"}, localSize: "OMPI_COMM_WORLD_LOCAL_SIZE", job: []string{"PMIX_NAMESPACE"}},
	{rank: "SLURM_PROCID", localRank: "SLURM_LOCALID", size: []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, job: []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}

// launch is what the launcher says of this process.
type launch struct {
	rank, size, localRank int
	job                   string
	torchrun, slurm       bool
	// Both are false if the launcher does not tell.
	oneHost, manyHosts bool
}

func (c Config) launch() (launch, error) {
	l := launch{rank: c.Rank, size: c.WorldSize}
	var from launcher
	for _, candidate := range launchers {
		if env(candidate.rank) != "" {
			from = candidate
			break
		}
	}
	if from.rank == "" {
		if c.Rank == 0 && c.WorldSize == 0 {
			return l, ErrNoRank
		}
		from = launchers[0]
	}
	var errs []error
	number := func(otherwise int, names ...string) int {
		for _, name := range names {
			if text := env(name); text != "" {
				n, err := strconv.Atoi(text)
				if err != nil || n < 0 {
					errs = append(errs, fmt.Errorf("%s is %q; it must be a whole number, 0 or more", name, text))
				}
				return n
			}
		}
		return otherwise
	}
	if c.WorldSize == 0 {
		if c.Rank == 0 {
			l.rank = number(0, from.rank)
		}
		if l.size = number(-1, from.size...); l.size < 0 && errs == nil {
			return l, fmt.Errorf("the rank is set but the world size is not: set %s", from.size[len(from.size)-1])
		}
	}
	l.localRank = number(l.rank, from.localRank)
	if local := number(0, from.localSize); local > 0 {
		l.oneHost, l.manyHosts = local == l.size, local < l.size
	}
	var job []string
	for _, name := range from.job {
		if part := env(name); part != "" {
			job = append(job, part)
		}
	}
	l.job = strings.Join(job, ".")
	l.torchrun, l.slurm = env("TORCHELASTIC_RUN_ID") != "", from.rank == "SLURM_PROCID"
	if l.slurm {
		l.oneHost = number(0, "SLURM_STEP_NUM_NODES") == 1
	}
	return l, errors.Join(errs...)
}

// seed is where rank 0 listens if MXCOMM_SEED does not say.
func (l launch) seed() (string, error) {
	host, digits := env("MASTER_ADDR"), env("MASTER_PORT")
	if strings.ContainsAny(host, "/\"' ") {
		return "", fmt.Errorf("MASTER_ADDR is %q; it must be a bare host name or IP address", host)
	}
	if h, p, err := net.SplitHostPort(host); err == nil {
		if digits != "" && digits != p {
			return "", fmt.Errorf("MASTER_ADDR is %q and MASTER_PORT is %s; give the port once", host, digits)
		}
		host, digits = h, p
	}
	if host == "" && l.slurm {
		host = firstHost(cmp.Or(env("SLURM_STEP_NODELIST"), env("SLURM_JOB_NODELIST")))
	}
	switch {
	case l.oneHost && (l.torchrun || env("MASTER_ADDR") == ""):
		// The launcher's choice is the host's public name, which would need a secret.
		host = "127.0.0.1"
	case host == "" && l.manyHosts:
		return "", errors.New("the ranks are on several hosts: set MASTER_ADDR to the host of rank 0")
	}

	port := defaultPort
	if digits != "" {
		var err error
		if port, err = strconv.Atoi(digits); err != nil || port < 1 || port > math.MaxUint16 {
			return "", fmt.Errorf("MASTER_PORT is %q; it must be a number from 1 to 65535", digits)
		}
	} else if l.job != "" && !l.torchrun {
		port = firstJobPort + int(crc32.ChecksumIEEE([]byte(l.job))%jobPorts)
	}
	if l.torchrun {
		if port += torchrunOffset; port > math.MaxUint16 {
			port -= 2 * torchrunOffset
		}
	}
	return net.JoinHostPort(cmp.Or(strings.Trim(host, "[]"), "127.0.0.1"), strconv.Itoa(port)), nil
}

// hostRange matches a bracket of a Slurm host list, and its first number.
var hostRange = regexp.MustCompile(`\[(\d+)[^\]]*\]`)

// firstHost returns the first host of a Slurm list such as "gpu[03-05,09],cpu1".
func firstHost(list string) string {
	first, _, _ := strings.Cut(hostRange.ReplaceAllString(list, "$1"), ",")
	return first
}
