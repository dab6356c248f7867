package grpcnet

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/mxcomm/mxcomm/transport"
)

const (
	service = "mxcomm.Mesh"
	method  = "Link"

	// The request metadata of a stream.
	versionKey = "mxcomm-version"
	sessionKey = "mxcomm-session-bin"
	sizeKey    = "mxcomm-size"
	fromKey    = "mxcomm-from"
	toKey      = "mxcomm-to"

	// http2Window is more than credit ever lets a peer send. Being fixed, it also
	// turns off gRPC's bandwidth probing.
	http2Window = 32 << 20

	// never stands in for gRPC's own limits: the join's deadline is the only one.
	never = 24 * time.Hour
	// witnessWait lets other streams start before a failed one is investigated.
	witnessWait = 500 * time.Millisecond
)

// processID lets ranks on one host see a process end even though a child has
// inherited its sockets.
type processID struct {
	PID   int
	Start string
}

// mesh starts a stream to each lower rank and accepts one from each higher. It
// returns when every rank has said that it has all its streams.
func (t *Transport) mesh(ctx context.Context, listener net.Listener, sec security) error {
	srv := t.serve(listener, sec)
	defer srv.shutOut()
	for _, l := range t.links[:t.Rank()] {
		t.wg.Go(func() { l.dial(sec) })
	}
	await := func(l *link, event <-chan struct{}, what string) error {
		l.receiving.Store(true)
		select {
		case <-event:
		case <-l.left:
		case <-t.settled:
			return t.outcome()
		case <-ctx.Done():
		}
		switch {
		case closed(event):
			l.receiving.Store(false)
			return nil
		case errors.Is(ctx.Err(), context.Canceled):
			return t.Fail(transport.Error{Kind: transport.Canceled, Rank: t.Rank(), Reporter: t.Rank(), Detail: "it gave up joining"})
		}
		return t.Fail(l.blame(transport.Timeout, "%s%s", what, srv.lastRefusal()))
	}
	for l := range t.each {
		if err := await(l, l.up, "no connection came about at "+t.cfg.Peers[min(l.peer, t.Rank())].Addr); err != nil {
			return err
		}
	}
	hello := control{Ready: &ready{processID{os.Getpid(), startOf(os.Getpid())}}}
	for l := range t.each {
		l.tell(hello)
	}
	for l := range t.each {
		if err := await(l, l.ready, "it did not connect to all ranks"); err != nil {
			return err
		}
	}
	return nil
}

// dial starts the stream to a lower rank, and serves it.
func (l *link) dial(sec security) {
	t, addr := l.t, l.t.cfg.Peers[l.peer].Addr
	fail := func(kind transport.Kind, err error) {
		select {
		case <-time.After(witnessWait):
			t.decide(l.blame(kind, "connecting to %s: %s", addr, status.Convert(err).Message()))
		case <-t.settled:
		}
	}
	raw, err := new(net.Dialer).DialContext(t.life, "tcp", addr)
	if err != nil {
		fail(transport.Lost, err)
		return
	}
	sock := t.newSocket(raw)
	defer sock.Close()
	client, err := grpc.NewClient("passthrough:///"+service,
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if l.claimed.Swap(true) {
				return nil, errors.New("a link is never connected twice")
			}
			return sock, nil
		}),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: never}, MinConnectTimeout: never}),
		grpc.WithTransportCredentials(sec), grpc.WithNoProxy(), grpc.WithDisableRetry(), grpc.WithDisableServiceConfig(),
		grpc.WithStaticStreamWindowSize(http2Window), grpc.WithStaticConnWindowSize(http2Window),
		grpc.WithReadBufferSize(0), grpc.WithWriteBufferSize(writeSize), experimental.WithBufferPool(&pieces),
	)
	if err != nil {
		fail(transport.Aborted, err)
		return
	}
	defer client.Close()
	// The stream ends with its socket, never before: the peer would take a
	// canceled stream for damage.
	ctx := metadata.AppendToOutgoingContext(context.Background(), versionKey, version, sessionKey, t.cfg.Session,
		sizeKey, strconv.Itoa(t.Size()), fromKey, strconv.Itoa(t.Rank()), toKey, strconv.Itoa(l.peer))
	s, err := client.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/"+service+"/"+method,
		grpc.ForceCodecV2(codec{}), grpc.MaxCallRecvMsgSize(maxFrame))
	if err == nil {
		err = admitted(s)
	}
	switch {
	case err == nil:
		t.cfg.Logger.Debug("connected", "peer", l.peer, "address", addr)
		l.run(s, sock)
		<-sock.life.Done()
	case sock.lost() != nil && status.Code(err) == codes.Unavailable:
		fail(transport.Lost, err)
	default:
		fail(transport.Mismatch, err)
	}
}

// admitted waits for the server's headers. A stream that is refused has none.
func admitted(s grpc.ClientStream) error {
	header, err := s.Header()
	if err != nil || len(header.Get(versionKey)) > 0 {
		return err
	}
	if err := s.RecvMsg(new(frame)); err != nil {
		return err
	}
	return errors.New("the server there is not mxcomm")
}
