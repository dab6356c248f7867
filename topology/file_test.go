package topology_test

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/mxcomm/mxcomm/topology"
)

const saved = `{"version": 1,
"hosts": [{"name": "a"}, {"name": "b"}],
"devices": [{"host": 1, "platform": "cuda", "index": 0, "name": "x", "peers": {"0000:01:00.0": 5e9}}],
"ranks": [{"host": 0}, {"host": 0}, {"host": 1, "device": 0}],
"links": [{"class": "host", "bandwidth": 1e9, "pairs": [["0-1", "0-1"]]},
          {"class": "network", "bandwidth": 1e8, "pairs": [["2", "0, 1"]]}],
"codecs": [{"name": "none", "bytes_per_value": 4, "error": 0, "encode": 1e10, "decode": 1e10},
           {"name": "mx4:8", "bytes_per_value": 0.625, "error": 0.108, "encode": 1e10, "decode": 1e10}],
"plans": [{"max_error": 0.12, "choices": [{"link": 0, "min_values": 0, "codec": "mx4:8"},
           {"link": 1, "min_values": 0, "codec": "mx4:8"}, {"link": 1, "min_values": 100, "codec": "none"}]}]}`

func TestASavedPlanIsFollowed(t *testing.T) {
	for _, text := range []string{saved, "\ufeff" + strings.ReplaceAll(saved, "\n", "\r\n") + "\r\n"} {
		job, err := topology.Read(strings.NewReader(text))
		if err != nil {
			t.Fatal(err)
		}
		pinned, err := job.Plan(0.12)
		if link := job.Between(1, 2); err != nil || pinned.Codec(link, 99) != "mx4:8" || pinned.Codec(link, 100) != "none" {
			t.Errorf("%+v, %v", pinned, err)
		}
		if fresh, err := job.Plan(0.2); err != nil || fresh.Codec(1, 1<<20) != "mx4:8" {
			t.Errorf("for another limit: %+v, %v", fresh, err)
		}
	}
}

func TestBadFilesNameTheCause(t *testing.T) {
	edit := func(from, to string) string { return strings.Replace(saved, from, to, 1) }
	manyRanks := `"ranks": [` + strings.Repeat(`{"host": 0},`, topology.MaxRanks)
	for _, c := range [][2]string{
		{"", "empty"},
		{"[]", "not a topology file"},
		{"null", "not a topology file"},
		{"\xff\xfe{\x00", "UTF-8"},
		{saved[:200], "cut short"},
		{saved + "x", "line 10"},
		{strings.Repeat(" ", 64<<20) + saved, "at most 64 MiB"},
		{edit(`"version": 1,`, ""), "not a topology file"},
		{edit(`"version": 1,`, `"version": 2, "new": 1,`), "has version 2"},
		{edit(`"bandwidth": 1e9`, `"speed": 1e9`), `unknown field "speed"`},
		{edit(`1e9`, `"1Gbit"`), "bandwidth"},
		{edit(`1e9`, `-1`), "links[0] has a bandwidth of -1"},
		{edit(`5e9`, `-5`), "devices[0]"},
		{edit(`"host", `, `"wifi", `), `class "wifi"`},
		{edit(`"ranks": [`, manyRanks), "1 to 8192 ranks"},
		{edit(`{"host": 0}`, `{"host": 2}`), "ranks[0] is on host 2"},
		{edit(`"device": 0`, `"device": 1`), "ranks[2] uses device 1"},
		{edit(`{"host": 0}`, `{"host": 0, "device": 0}`), "its device is on host 1"},
		{edit(`"0, 1"`, `"0-3"`), `"0-3" is not a rank`},
		{edit(`"0, 1"`, `"1-0"`), `"1-0" is not a rank`},
		{edit(`["0-1", "0-1"]`, `["0-1", "0-2"]`), "both join ranks"},
		{edit(`["0-1", "0-1"]`, `["0", "0"]`), "links[0] joins no two ranks"},
		{edit(`["0-1", "0-1"]`, `["0-1", "`+strings.Repeat("0-1,", 99)+`0"]`), "again and again"},
		{edit(`"bytes_per_value": 4`, `"bytes_per_value": 0`), "codecs[0]"},
		{edit(`"max_error": 0.12`, `"max_error": 0.1`), "over max_error"},
		{edit(`"codec": "none"`, `"codec": "fp16"`), `"fp16", which is not among the codecs`},
		{edit(`"min_values": 100`, `"min_values": 0`), "out of order"},
		{edit(`"min_values": 0`, `"min_values": 1`), "needs a choice with min_values 0"},
		{edit(`"link": 0`, `"link": 2`), "is for link 2"},
	} {
		if _, err := topology.Read(strings.NewReader(c[0])); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("got %v, want %q", err, c[1])
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(saved))
	f.Add([]byte(saved + saved))
	f.Fuzz(func(t *testing.T, data []byte) {
		job, err := topology.Read(bytes.NewReader(data))
		if err != nil {
			return
		}
		if plan, err := job.Plan(0.12); err == nil {
			job.Plans = []topology.Plan{plan}
		}
		written, err := json.Marshal(job)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := topology.Read(bytes.NewReader(written)); err != nil {
			t.Fatalf("cannot read what was written: %v\n%s", err, written)
		}
	})
}
