package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/mxcomm/mxcomm/internal/tool/savings"
	"github.com/mxcomm/mxcomm/topology"
)

// job is the collective and its ranks, by the flags or else by file, which may
// be nil. Where neither tells of domains, each rank is one.
func (f *savingsLinkFlags) job(given func(flag string) bool, file *topology.Job) (savings.Job, error) {
	name := strings.ReplaceAll(strings.ToLower(strings.TrimSpace(f.collective)), "_", "-")
	job := savings.Job{Collective: savings.Collective(name), PerDomain: 1}
	if known := []savings.Collective{savings.AllToAll, savings.AllReduce, savings.ReduceScatter, savings.AllGather}; !slices.Contains(known, job.Collective) {
		return job, fmt.Errorf("--collective %q is not one of %v", f.collective, known)
	}
	switch {
	case given("ranks") && f.ranks < 2:
		return job, fmt.Errorf("--ranks is %d; an exchange takes at least 2", f.ranks)
	case given("ranks"):
		job.Ranks = f.ranks
	case file != nil && len(file.Ranks) > 1:
		job.Ranks = len(file.Ranks)
		if sizes := domainSizes(file); len(sizes) > 1 {
			job.PerDomain = slices.Min(sizes) // its ranks have the most to send
		}
	}
	if !given("ranks-per-host") {
		return job, nil
	}
	switch job.PerDomain = f.perHost; {
	case f.perHost < 1:
		return job, fmt.Errorf("--ranks-per-host is %d; a host has at least 1", f.perHost)
	case job.Ranks%f.perHost != 0:
		return job, fmt.Errorf("%d ranks do not fill hosts of %d, the --ranks-per-host", job.Ranks, f.perHost)
	case job.Ranks == f.perHost:
		return job, errors.New("--ranks-per-host puts all ranks on one host, so nothing crosses the link; leave it out to predict for a link inside the host")
	}
	return job, nil
}

func domainSizes(file *topology.Job) []int {
	sizes := map[string]int{}
	for rank := range file.Ranks {
		sizes[file.Domain(rank)]++
	}
	return slices.Collect(maps.Values(sizes))
}

// slowestBetweenDomains needs a file of several domains, with every speed known.
func slowestBetweenDomains(file *topology.Job) topology.Link {
	domains := make([]string, len(file.Ranks))
	crossing := map[int]topology.Link{}
	for a := range domains {
		domains[a] = file.Domain(a)
		for b := range a {
			if i := file.Between(a, b); domains[a] != domains[b] {
				crossing[i] = file.Links[i]
			}
		}
	}
	var slowest topology.Link
	for _, i := range slices.Sorted(maps.Keys(crossing)) {
		if link := crossing[i]; slowest.Class == "" || link.RankBandwidth() < slowest.RankBandwidth() {
			slowest = link
		}
	}
	return slowest
}
