package topology

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A span is the ranks from first to last.
type span struct{ first, last int }

// parseRanks reads a list such as "0-3,8" in a job of n ranks, and counts them.
func parseRanks(text string, n int) (spans []span, count int, err error) {
	for item := range strings.SplitSeq(text, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.Atoi(strings.TrimSpace(from))
		last, err2 := strconv.Atoi(strings.TrimSpace(to))
		if err1 != nil || err2 != nil || first > last || last >= n {
			return nil, 0, fmt.Errorf("%.40q is not a rank or a range of ranks from 0 to %d", item, n-1)
		}
		spans = append(spans, span{first, last})
		count += last - first + 1
	}
	return spans, count, nil
}

func formatRanks(spans []span) string {
	items := make([]string, len(spans))
	for i, s := range spans {
		items[i] = strconv.Itoa(s.first)
		if s.last > s.first {
			items[i] += "-" + strconv.Itoa(s.last)
		}
	}
	return strings.Join(items, ",")
}

func appendRank(spans []span, rank int) []span {
	if n := len(spans); n > 0 && spans[n-1].last == rank-1 {
		spans[n-1].last = rank
		return spans
	}
	return append(spans, span{rank, rank})
}

func eachRank(spans []span) func(func(int) bool) {
	return func(yield func(int) bool) {
		for _, s := range spans {
			for rank := s.first; rank <= s.last; rank++ {
				if !yield(rank) {
					return
				}
			}
		}
	}
}

// placeListed enters the pairs that Links lists into the matrix.
func (j *Job) placeListed() error {
	n := len(j.Ranks)
	budget := 4 * n * n // a short file that repeats its pairs must not take long
	for i, l := range j.Links {
		entry := uint16(i + 1)
		for _, pair := range l.Pairs {
			left, lefts, err := parseRanks(pair[0], n)
			if err != nil {
				return fmt.Errorf("links[%d]: %w", i, err)
			}
			right, rights, err := parseRanks(pair[1], n)
			if err != nil {
				return fmt.Errorf("links[%d]: %w", i, err)
			}
			if lefts > budget/rights {
				return fmt.Errorf("links[%d] lists the same pairs again and again", i)
			}
			budget -= lefts * rights
			for a := range eachRank(left) {
				for b := range eachRank(right) {
					if a == b {
						continue
					}
					if other := j.row(a)[b]; other != 0 && other != entry {
						return fmt.Errorf("links[%d] and links[%d] both join ranks %d and %d", other-1, i, a, b)
					}
					j.row(a)[b], j.row(b)[a] = entry, entry
				}
			}
		}
	}
	return nil
}

// listPairs rewrites each link's Pairs from the matrix. Ranks with the same
// peers share an entry, so a list grows with the hosts, not with the pairs.
func (j *Job) listPairs() {
	type block struct{ from, to []span }
	blocks := make([][]*block, len(j.Links))
	byPeers := make([]map[string]*block, len(j.Links))
	for i := range j.Links {
		j.Links[i].Peers = 0
		byPeers[i] = map[string]*block{}
	}
	peers, counts := make([][]span, len(j.Links)), make([]int, len(j.Links))
	for a := range j.Ranks {
		var used []int
		for b, entry := range j.row(a) {
			if i := int(entry) - 1; i >= 0 {
				if counts[i]++; counts[i] == 1 {
					used = append(used, i)
				}
				peers[i] = appendRank(peers[i], b)
			}
		}
		for _, i := range used {
			j.Links[i].Peers = max(j.Links[i].Peers, counts[i])
			to := withSelf(peers[i], a, j.Links[i].Class)
			key := formatRanks(to)
			if byPeers[i][key] == nil {
				byPeers[i][key] = &block{to: to}
				blocks[i] = append(blocks[i], byPeers[i][key])
			}
			byPeers[i][key].from = appendRank(byPeers[i][key].from, a)
			peers[i], counts[i] = nil, 0
		}
	}
	for i := range j.Links {
		j.Links[i].Pairs = nil
		listed := map[[2]string]bool{}
		for _, b := range blocks[i] {
			from, to := formatRanks(b.from), formatRanks(b.to)
			if !listed[[2]string{to, from}] {
				listed[[2]string{from, to}] = true
				j.Links[i].Pairs = append(j.Links[i].Pairs, [2]string{from, to})
			}
		}
	}
}

// withSelf adds a rank to its own peers on links that join a clique, so that
// all members list the same set.
func withSelf(peers []span, self int, class Class) []span {
	if class == OverNetwork || class == OverPCIe {
		return peers
	}
	at, _ := slices.BinarySearchFunc(peers, self, func(s span, rank int) int { return s.first - rank })
	var joined []span
	for _, s := range slices.Insert(peers, at, span{self, self}) {
		joined = appendRank(joined, s.first)
		joined[len(joined)-1].last = s.last
	}
	return joined
}
