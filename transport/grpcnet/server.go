package grpcnet

import (
	"context"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"strconv"
	"strings"
	"sync"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/mxcomm/mxcomm/transport"
)

// server accepts the streams of higher ranks. It is also gRPC's listener.
type server struct {
	net.Listener
	t   *Transport
	sec security

	mu sync.Mutex
	// unproven holds the sockets that carry no member's stream; nil once shut.
	unproven map[*socket]bool
	refusal  string
}

func (t *Transport) serve(listener net.Listener, sec security) *server {
	s := &server{Listener: listener, t: t, sec: sec, unproven: map[*socket]bool{}}
	g := grpc.NewServer(
		grpc.Creds(sec), grpc.ForceServerCodecV2(codec{}), grpc.WaitForHandlers(true), grpc.ConnectionTimeout(never),
		grpc.MaxRecvMsgSize(maxFrame), grpc.MaxConcurrentStreams(1), grpc.MaxHeaderListSize(8<<10),
		grpc.StaticStreamWindowSize(http2Window), grpc.StaticConnWindowSize(http2Window),
		grpc.ReadBufferSize(0), grpc.WriteBufferSize(writeSize), experimental.BufferPool(&pieces),
		grpc.ChainStreamInterceptor(
			logStreams(t.cfg.Logger),
			recovery.StreamServerInterceptor(recovery.WithRecoveryHandler(s.recovered)),
			auth.StreamServerInterceptor(s.authenticate),
		),
	)
	g.RegisterService(&grpc.ServiceDesc{
		ServiceName: service,
		Streams:     []grpc.StreamDesc{{StreamName: method, Handler: s.handle, ClientStreams: true, ServerStreams: true}},
	}, nil)
	t.wg.Go(func() {
		// Serve returns when the listener closes; its connections live on.
		_ = g.Serve(s)
		<-t.life.Done()
		g.Stop()
	})
	return s
}

// logStreams logs the start and end of each stream. The handler gets the bare
// stream, since the logging wrapper allocates for every message.
func logStreams(log *slog.Logger) grpc.StreamServerInterceptor {
	logged := logging.StreamServerInterceptor(logging.LoggerFunc(func(ctx context.Context, _ logging.Level, msg string, fields ...any) {
		log.DebugContext(ctx, msg, fields...)
	}))
	return func(srv any, bare grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return logged(srv, bare, info, func(srv any, _ grpc.ServerStream) error { return handler(srv, bare) })
	}
}

func (s *server) recovered(p any) error {
	detail := fmt.Sprintf("panic in a stream: %v", p)
	s.t.settle(transport.Error{Kind: transport.Aborted, Rank: s.t.Rank(), Reporter: s.t.Rank(), Detail: detail}, false)
	return status.Error(codes.Internal, detail)
}

func (s *server) Accept() (net.Conn, error) {
	conn, err := s.Listener.Accept()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unproven == nil {
		conn.Close()
		return nil, net.ErrClosed
	}
	sock := s.t.newSocket(conn)
	s.unproven[sock] = true
	context.AfterFunc(sock.life, func() { s.forget(sock) })
	return sock, nil
}

func (s *server) forget(sock *socket) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.unproven, sock)
}

// shutOut leaves strangers nothing to connect to, and drops those that have.
func (s *server) shutOut() {
	s.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	for sock := range s.unproven {
		sock.hangUp()
	}
	s.unproven = nil
}

// lastRefusal is a hint to append to the error of a join that timed out.
func (s *server) lastRefusal() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refusal
}

type caller struct {
	link   *link
	socket *socket
}

type callerKey struct{}

func (s *server) authenticate(ctx context.Context) (context.Context, error) {
	p, _ := peer.FromContext(ctx)
	id := p.AuthInfo.(identity)
	l, err := s.admit(ctx, id)
	if err != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.refusal == "" {
			s.t.cfg.Logger.Warn("refused a connection", "address", p.Addr, "error", err)
		}
		s.refusal = fmt.Sprintf("; a connection from %s was refused: %s", p.Addr, status.Convert(err).Message())
		return nil, err
	}
	s.forget(id.socket)
	return context.WithValue(ctx, callerKey{}, caller{l, id.socket}), nil
}

// admit claims the caller's link, if it is a member of this group.
func (s *server) admit(ctx context.Context, id identity) (*link, error) {
	if err := s.sec.trust(id.AuthInfo, x509.ExtKeyUsageClientAuth); err != nil {
		return nil, status.Error(codes.Unauthenticated, err.Error())
	}
	t := s.t
	get := func(key string) string { return strings.Join(metadata.ValueFromIncomingContext(ctx, key), ",") }
	refuse := func(format string, args ...any) (*link, error) {
		return nil, status.Errorf(codes.FailedPrecondition, format, args...)
	}
	from, err := strconv.Atoi(get(fromKey))
	switch {
	case get(versionKey) != version:
		return refuse("different protocol versions: rank %d speaks %q and its caller %.20q", t.Rank(), version, get(versionKey))
	case get(sessionKey) != t.cfg.Session:
		return refuse("the listener belongs to another job")
	case get(sizeKey) != strconv.Itoa(t.Size()):
		return refuse("different world sizes: rank %d has %d and its caller %.20q", t.Rank(), t.Size(), get(sizeKey))
	case get(toKey) != strconv.Itoa(t.Rank()):
		return refuse("the listener is rank %d, not rank %.20q", t.Rank(), get(toKey))
	case err != nil || from <= t.Rank() || from >= t.Size():
		return refuse("rank %d of %d takes no call from rank %.20q", t.Rank(), t.Size(), get(fromKey))
	case t.links[from].claimed.Swap(true):
		return refuse("duplicate rank: rank %d is already connected", from)
	}
	return t.links[from], nil
}

func (s *server) handle(_ any, stream grpc.ServerStream) error {
	c := stream.Context().Value(callerKey{}).(caller)
	// If the headers cannot be sent, the link's reader meets the cause.
	_ = stream.SendHeader(metadata.Pairs(versionKey, version))
	c.link.run(stream, c.socket)
	<-c.socket.life.Done()
	return nil
}
