package grpcnet

import (
	"context"
	"crypto/tls"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/mxcomm/mxcomm/transport"
)

// call opens a stream as rank 1 would, but without checking the server.
func call(t *testing.T, addr, secret, protocol string) (grpc.ClientStream, error) {
	cert, err := derivedCertificate([]byte(secret))
	if err != nil {
		t.Fatal(err)
	}
	creds := credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{cert}, InsecureSkipVerify: true})
	client, err := grpc.NewClient("passthrough:///"+addr, grpc.WithTransportCredentials(creds), grpc.WithNoProxy())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	ctx := metadata.AppendToOutgoingContext(t.Context(), versionKey, protocol, sessionKey, "s", sizeKey, "2", fromKey, "1", toKey, "0")
	s, err := client.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/"+service+"/"+method, grpc.ForceCodecV2(codec{}))
	if err != nil {
		t.Fatal(err)
	}
	return s, admitted(s)
}

func TestServerChecksItsCaller(t *testing.T) {
	listeners, peers := listen(t, 2)
	result := make(chan error, 1)
	go func() {
		_, err := Connect(context.Background(), listeners[0], Config{Peers: peers, Session: "s", Secret: []byte("right")})
		result <- err
	}()
	if _, err := call(t, peers[0].Addr, "wrong", version); status.Code(err) != codes.Unauthenticated {
		t.Errorf("a wrong secret got %v", err)
	}
	if _, err := call(t, peers[0].Addr, "right", "0"); err == nil || !strings.Contains(err.Error(), "protocol versions") {
		t.Errorf("another version got %v", err)
	}
	s, err := call(t, peers[0].Addr, "right", version)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := call(t, peers[0].Addr, "right", version); err == nil || !strings.Contains(err.Error(), "duplicate rank") {
		t.Errorf("a second rank 1 got %v", err)
	}
	huge := transport.NewMessage(0)
	huge.Data = make([]byte, maxFrame+1)
	_ = s.SendMsg(&frame{msg: huge}) // the server may hang up first
	wantFailure(t, <-result, transport.Corrupt, 1, "larger than max")
}
