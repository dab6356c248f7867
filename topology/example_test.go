package topology_test

import (
	"fmt"
	"log"

	"github.com/mxcomm/mxcomm/topology"
)

// Plan for two hosts with 10 Gbit/s NICs.
func Example() {
	nics := []topology.NIC{{Name: "eth0", Bandwidth: 10e9 / 8}}
	job := &topology.Job{
		Hosts: []topology.Host{{Name: "a", NICs: nics}, {Name: "b", NICs: nics}},
		Ranks: []topology.Rank{{Host: 0}, {Host: 1}},
		Codecs: []topology.Codec{
			{Name: "none", BytesPerValue: 4, Encode: 20e9, Decode: 20e9},
			{Name: "mx4:8", BytesPerValue: 0.625, Error: 0.108, Encode: 10e9, Decode: 10e9},
		},
	}
	if err := job.Connect(); err != nil {
		log.Fatal(err)
	}
	plan, err := job.Plan(0.12)
	if err != nil {
		log.Fatal(err)
	}
	link := job.Between(0, 1)
	fmt.Println(job.Links[link].Class, plan.Codec(link, 100), plan.Codec(link, 1_000_000))
	// Output: network none mx4:8
}
