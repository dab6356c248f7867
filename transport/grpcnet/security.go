package grpcnet

import (
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// Certificates are a user's own identity for mutual TLS. Ranks are known by
// address and not by name, so any certificate that Authority has signed is taken
// for a member's: use an authority of the cluster's own.
type Certificates struct {
	// Own must be valid for both clients and servers.
	Own       tls.Certificate
	Authority *x509.CertPool
}

// security is gRPC's credentials. It tells a stream which socket carries it.
type security struct {
	credentials.TransportCredentials
	// verify checks a peer's chain. It is nil without TLS.
	verify func(chain []*x509.Certificate, usage x509.ExtKeyUsage) error
}

func newSecurity(cfg Config) (security, error) {
	var s security
	var own tls.Certificate
	var err error
	switch {
	case cfg.Certificates != nil:
		own, s.verify = cfg.Certificates.Own, cfg.Certificates.verify
		err = cfg.Certificates.Check()
	case len(cfg.Secret) > 0:
		own, err = derivedCertificate(cfg.Secret)
		s.verify = func(chain []*x509.Certificate, _ x509.ExtKeyUsage) error {
			if len(chain) == 0 || !own.PrivateKey.(ed25519.PrivateKey).Public().(ed25519.PublicKey).Equal(chain[0].PublicKey) {
				return errors.New("wrong secret: the other side's certificate does not come from this rank's secret")
			}
			return nil
		}
	default:
		return security{TransportCredentials: insecure.NewCredentials()}, nil
	}
	// TLS proves that each side holds its certificate's key. Whether that is a
	// member's key is for ClientHandshake and the auth interceptor to say.
	s.TransportCredentials = credentials.NewTLS(&tls.Config{
		MinVersion:                  tls.VersionTLS13,
		Certificates:                []tls.Certificate{own},
		ClientAuth:                  tls.RequireAnyClientCert,
		InsecureSkipVerify:          true,
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	})
	return s, err
}

// derivedCertificate has the same key on every rank that knows secret.
func derivedCertificate(secret []byte) (tls.Certificate, error) {
	seed, err := hkdf.Key(sha256.New, secret, nil, "mxcomm tls", ed25519.SeedSize)
	if err != nil {
		return tls.Certificate{}, err
	}
	key := ed25519.NewKeyFromSeed(seed)
	// Only the key is ever checked, so clocks need not agree.
	template := &x509.Certificate{NotBefore: time.Unix(0, 0), NotAfter: time.Unix(0, 0)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

func (c *Certificates) verify(chain []*x509.Certificate, usage x509.ExtKeyUsage) error {
	if len(chain) == 0 {
		return errors.New("no certificate")
	}
	between := x509.NewCertPool()
	for _, cert := range chain[1:] {
		between.AddCert(cert)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: c.Authority, Intermediates: between, KeyUsages: []x509.ExtKeyUsage{usage}})
	return err
}

// Check reports whether peers with the same authority would accept Own.
func (c *Certificates) Check() error {
	if c.Authority == nil {
		return errors.New("the certificates lack an authority")
	}
	var chain []*x509.Certificate
	for _, der := range c.Own.Certificate {
		cert, err := x509.ParseCertificate(der)
		if err != nil {
			return fmt.Errorf("this rank's certificate: %w", err)
		}
		chain = append(chain, cert)
	}
	for _, usage := range []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth} {
		if err := c.verify(chain, usage); err != nil {
			return fmt.Errorf("this rank's certificate must be signed by the authority, for both servers and clients: %w", err)
		}
	}
	return nil
}

// identity is the result of a handshake.
type identity struct {
	credentials.AuthInfo
	socket *socket
}

func (s security) trust(info credentials.AuthInfo, usage x509.ExtKeyUsage) error {
	if s.verify == nil {
		return nil
	}
	tlsInfo, _ := info.(credentials.TLSInfo)
	return s.verify(tlsInfo.State.PeerCertificates, usage)
}

func (s security) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	c, info, err := s.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err == nil {
		err = s.trust(info, x509.ExtKeyUsageServerAuth)
	}
	if err != nil {
		return nil, nil, err
	}
	return conn{c, raw.(*socket)}, info, nil
}

func (s security) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	c, info, err := s.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		return nil, nil, err
	}
	return conn{c, raw.(*socket)}, identity{info, raw.(*socket)}, nil
}

func (s security) Clone() credentials.TransportCredentials {
	return security{s.TransportCredentials.Clone(), s.verify}
}
