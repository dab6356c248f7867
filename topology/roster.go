package topology

import "net/netip"

// Roster lists the ranks of a job. It is fixed when the last one has joined.
type Roster struct {
	// Session tells this group from any other, including an earlier group of
	// the same job.
	Session string
	// Members holds one entry a rank, in rank order.
	Members []Member
}

// Member is one rank of a Roster.
type Member struct {
	Rank int
	// Host and PID identify the rank's process to a person.
	Host string
	PID  int
	// Addr is where the rank accepts data connections.
	Addr netip.AddrPort
}
