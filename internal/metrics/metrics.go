// Package metrics serves a group's counters to Prometheus.
package metrics

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/mxcomm/mxcomm/all2all"
	"github.com/mxcomm/mxcomm/internal/engine/exchange"
	"github.com/mxcomm/mxcomm/transport"
)

// Server serves /metrics for one group.
type Server struct {
	listener net.Listener
	http     *http.Server
	serving  sync.WaitGroup
	registry *prometheus.Registry
	waits    []waits // by peer
}

// waits are in nanoseconds.
type waits struct{ send, recv atomic.Int64 }

// Listen starts serving. The page is empty until Report.
func Listen(addr string) (*Server, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("listening for metrics: %w", err)
	}
	s := &Server{listener: listener, registry: prometheus.NewRegistry()}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	s.http = &http.Server{Handler: mux, ReadTimeout: 10 * time.Second, WriteTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	s.serving.Go(func() { _ = s.http.Serve(listener) }) // it returns at Close
	return s, nil
}

// Addr is where the server listens.
func (s *Server) Addr() string { return s.listener.Addr().String() }

// Close stops serving.
func (s *Server) Close() error {
	defer s.serving.Wait()
	return s.http.Close()
}

// Time returns link with its waits measured. Call it once, before Report.
func (s *Server) Time(link transport.Transport) transport.Transport {
	s.waits = make([]waits, link.Size())
	return timed{link, s.waits}
}

type timed struct {
	transport.Transport
	waits []waits
}

func (t timed) Send(ctx context.Context, peer int, msg *transport.Message) error {
	defer addSince(&t.waits[peer].send, time.Now())
	return t.Transport.Send(ctx, peer, msg)
}

func (t timed) Recv(ctx context.Context, peer int) (*transport.Message, error) {
	defer addSince(&t.waits[peer].recv, time.Now())
	return t.Transport.Recv(ctx, peer)
}

func addSince(total *atomic.Int64, start time.Time) { total.Add(int64(time.Since(start))) }

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("mxcomm_"+name+"_total", help, append([]string{"rank"}, labels...), nil)
}

// Report starts reporting on group.
func (s *Server) Report(group *all2all.Group) {
	var (
		calls    = describe("calls", "Finished exchanges of tensors.")
		seconds  = describe("call_seconds", "Time in those exchanges, waiting included.")
		raw      = describe("raw_bytes", "Bytes that float32 would have sent to other ranks.")
		encoded  = describe("encoded_bytes", "Bytes that the codecs made of them.")
		between  = describe("between_bytes", "The part of the encoded bytes that went to other domains.")
		stock    = describe("stock_between_bytes", "Bytes that a stock collective would have sent to other domains, in float32.")
		wire     = describe("wire_bytes", "Bytes written to the data sockets or to peers' memory, or handed to NCCL.")
		waiting  = describe("wait_seconds", "Time spent waiting to send to a peer or to receive from it.", "peer", "direction")
		failures = describe("errors", "Failures of the group, by kind and by the rank at fault.", "kind", "culprit")
	)
	rank := strconv.Itoa(group.Rank())
	s.registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		count := func(desc *prometheus.Desc, value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, append([]string{rank}, labels...)...)
		}
		stats := group.Stats()
		count(calls, float64(stats.Calls))
		count(seconds, stats.Time.Seconds())
		count(raw, float64(stats.RawBytes))
		count(encoded, float64(stats.EncodedBytes))
		count(between, float64(stats.BetweenBytes))
		count(stock, float64(stats.StockBetweenBytes))
		count(wire, float64(stats.WireBytes))
		for peer := range s.waits {
			if peer != group.Rank() {
				send, receive := (*exchange.Group)(group).Waited(peer)
				count(waiting, (send + time.Duration(s.waits[peer].send.Load())).Seconds(), strconv.Itoa(peer), "send")
				count(waiting, (receive + time.Duration(s.waits[peer].recv.Load())).Seconds(), strconv.Itoa(peer), "receive")
			}
		}
		if e, ok := errors.AsType[*transport.Error](group.Err()); ok {
			count(failures, 1, string(e.Kind), strconv.Itoa(e.Rank))
		} else {
			count(failures, 0, "", "")
		}
	}))
}
