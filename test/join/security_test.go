//go:build linux

package join

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	crand "crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/mxcomm/mxcomm/internal/testutil/porttest"
	"github.com/mxcomm/mxcomm/test/internal/ranks"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func save(t *testing.T, content []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestSecretAsUsersSaveIt(t *testing.T) {
	port := porttest.Free(t)
	settings := []string{"MXCOMM_SECRET=open sesame", "MXCOMM_SECRET= open sesame\r"}
	for _, content := range []string{"open sesame\n", "open sesame\r\n", "\uFEFFopen sesame \r\n\r\n"} {
		settings = append(settings, "MXCOMM_SECRET_FILE="+save(t, []byte(content)))
	}
	var job []*ranks.Process
	for r, setting := range settings {
		job = append(job, ranks.Start(t, "once", ranks.Env(r, len(settings), port, setting)...))
	}
	ranks.Succeeds(job...)
}

// authority returns a function that issues the settings of one rank.
func authority(t *testing.T) func() []string {
	issue := func(template, parent *x509.Certificate, signer *ecdsa.PrivateKey) (string, *ecdsa.PrivateKey) {
		key := must(ecdsa.GenerateKey(elliptic.P256(), crand.Reader))
		if signer == nil {
			signer = key
		}
		template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
		der := must(x509.CreateCertificate(crand.Reader, template, parent, key.Public(), signer))
		return save(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})), key
	}
	root := &x509.Certificate{Subject: pkix.Name{CommonName: "cluster"}, IsCA: true, BasicConstraintsValid: true}
	rootFile, rootKey := issue(root, root, nil)
	return func() []string {
		cert, key := issue(&x509.Certificate{Subject: pkix.Name{CommonName: "rank"}}, root, rootKey)
		keyFile := save(t, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))}))
		return []string{"MXCOMM_SECRET=gossip", "MXCOMM_TLS_CA=" + rootFile, "MXCOMM_TLS_CERT=" + cert, "MXCOMM_TLS_KEY=" + keyFile}
	}
}

func TestOwnCertificates(t *testing.T) {
	t.Parallel()
	ours, theirs := authority(t), authority(t)
	start := func(rank, port int, env ...string) *ranks.Process {
		return ranks.Start(t, "once", ranks.Env(rank, 2, port, env...)...)
	}
	port := porttest.Free(t)
	ranks.Succeeds(start(0, port, ours()...), start(1, port, ours()...))

	port = porttest.Free(t)
	start(0, port, ours()...)
	start(1, port, theirs()...).Fails("mismatch: rank 0", "unknown authority")

	start(0, porttest.Free(t), append(ours(), theirs()[1])...).Fails("this rank's certificate", "unknown authority")
}

// The stranger sends noise to the job's own ports, before and after it has joined.
func TestStrangerDisturbsNothing(t *testing.T) {
	t.Parallel()
	port, dataPort := porttest.Free(t), porttest.Free(t)
	seedAddr, dataAddr := fmt.Sprint("127.0.0.1:", port), fmt.Sprint("127.0.0.1:", dataPort)
	rng := rand.NewChaCha8([32]byte{})
	pester := func(network, addr string) {
		for _, opening := range []string{"", "{", `{"Version":1,"Rank":1,"Size":2}`, "\xf4\x10", "\x0a\x00\x00\x01\x00", "\x16\x03\x01", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"} {
			for _, length := range []int{0, 1, 1300} {
				conn, err := net.Dial(network, addr)
				for deadline := time.Now().Add(ranks.Hang); err != nil; conn, err = net.Dial(network, addr) {
					if time.Sleep(20 * time.Millisecond); time.Now().After(deadline) {
						t.Fatal(err)
					}
				}
				t.Cleanup(func() { conn.Close() })
				noise := must(io.ReadAll(io.LimitReader(rng, int64(length))))
				_, _ = conn.Write(append([]byte(opening), noise...)) // the job may hang up first
			}
		}
	}
	seed := ranks.Start(t, "held", ranks.Env(0, 2, port, "MXCOMM_SECRET=ours", fmt.Sprint("MXCOMM_DATA_PORT=", dataPort))...)
	pester("tcp", seedAddr)
	pester("udp", seedAddr)
	pester("tcp", dataAddr)
	peer := ranks.Start(t, "held", ranks.Env(1, 2, port, "MXCOMM_SECRET=ours")...)
	running(seed, peer)
	pester("tcp", seedAddr)
	pester("udp", seedAddr)
	if conn, err := net.Dial("tcp", dataAddr); err == nil {
		conn.Close()
		t.Error("a running job still listens for data connections")
	}
	finish(seed, peer)
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	port, metrics := porttest.Free(t), porttest.Free(t)
	// Rank 1 adds its number on the host to the port.
	seed := ranks.Start(t, "held", ranks.Env(0, 2, port)...)
	peer := ranks.Start(t, "held", ranks.Env(1, 2, port, fmt.Sprint("MXCOMM_METRICS_ADDR=", metrics-1))...)
	running(seed, peer)
	missing := func(patterns ...string) string {
		response := must(http.Get(fmt.Sprintf("http://127.0.0.1:%d/metrics", metrics)))
		defer response.Body.Close()
		page := must(io.ReadAll(response.Body))
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)^mxcomm_" + pattern + "$").Match(page) {
				return fmt.Sprintf("no %s in\n%s", pattern, page)
			}
		}
		return ""
	}
	const positive = ` [0-9.]*[1-9].*`
	if m := missing(`calls_total{rank="1"} 1`, `raw_bytes_total{rank="1"} 4000`, `encoded_bytes_total{rank="1"} 625`,
		`wire_bytes_total{rank="1"}`+positive, `call_seconds_total{rank="1"}`+positive,
		`wait_seconds_total{direction="receive",peer="0",rank="1"}`+positive, `errors_total{.*} 0`); m != "" {
		t.Fatal(m)
	}
	seed.Signal(9)
	for deadline := time.Now().Add(ranks.Hang); ; time.Sleep(100 * time.Millisecond) {
		m := missing(`errors_total{culprit="0",kind="lost",rank="1"} 1`)
		if m == "" {
			break
		}
		if time.Now().After(deadline) {
			t.Fatal(m)
		}
	}
}
