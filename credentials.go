package mxcomm

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/mxcomm/mxcomm/transport/grpcnet"
)

// maxCredential is far above any secret or certificate bundle, in bytes.
const maxCredential = 4 << 20

// readCredential returns a file without the byte order mark that an editor may add.
func readCredential(what, path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("reading %s: %w", what, err)
	}
	defer f.Close()
	b, err := io.ReadAll(io.LimitReader(f, maxCredential+1))
	if err != nil {
		return "", fmt.Errorf("reading %s: %w", what, err)
	}
	text := strings.TrimSpace(strings.TrimPrefix(string(b), "\uFEFF"))
	if text == "" || len(b) > maxCredential {
		return "", fmt.Errorf("reading %s: %s must hold from 1 byte to 4 MiB", what, path)
	}
	return text, nil
}

func (s *settings) readSecret() (err error) {
	switch text := env("MXCOMM_INSECURE"); strings.ToLower(text) {
	case "1", "true", "yes", "on":
		s.Insecure = true
	case "", "0", "false", "no", "off":
	default:
		return fmt.Errorf("MXCOMM_INSECURE is %q; use 1 or 0", text)
	}
	s.Secret = given(s.Secret, "MXCOMM_SECRET")
	if path := env("MXCOMM_SECRET_FILE"); s.Secret == "" && path != "" {
		s.Secret, err = readCredential("the secret (MXCOMM_SECRET_FILE)", path)
	}
	return err
}

func (s *settings) readCertificates() error {
	certFile, keyFile, caFile := given(s.CertFile, "MXCOMM_TLS_CERT"), given(s.KeyFile, "MXCOMM_TLS_KEY"), given(s.CAFile, "MXCOMM_TLS_CA")
	if certFile+keyFile+caFile == "" {
		return nil
	}
	if certFile == "" || keyFile == "" || caFile == "" {
		return errors.New("your own certificates take all three of MXCOMM_TLS_CERT, MXCOMM_TLS_KEY and MXCOMM_TLS_CA")
	}
	cert, certErr := readCredential("the certificate", certFile)
	key, keyErr := readCredential("the key", keyFile)
	ca, caErr := readCredential("the authority", caFile)
	if err := errors.Join(certErr, keyErr, caErr); err != nil {
		return err
	}
	own, err := tls.X509KeyPair([]byte(cert), []byte(key))
	if err != nil {
		return fmt.Errorf("the certificate %s and key %s: %w", certFile, keyFile, err)
	}
	s.certificates = &grpcnet.Certificates{Own: own, Authority: x509.NewCertPool()}
	if !s.certificates.Authority.AppendCertsFromPEM([]byte(ca)) {
		return fmt.Errorf("the authority %s holds no PEM certificate", caFile)
	}
	return s.certificates.Check()
}
