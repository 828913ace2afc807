package export

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/srv"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// connection is etcdctl's connection flags.
type connection struct {
	clientv3.ConfigSpec
	domain, serviceName string
	insecureDiscovery   bool
}

// parse takes the flags, and ETCDCTL_* for those that are not given.
func (c *connection) parse(options []string, warnings *[]string) error {
	c.Secure, c.Auth = new(clientv3.SecureConfig), new(clientv3.AuthConfig)
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringSliceVar(&c.Endpoints, "endpoints", []string{"127.0.0.1:2379"}, "")
	flags.StringVar(&c.Secure.Cacert, "cacert", "", "")
	flags.StringVar(&c.Secure.Cert, "cert", "", "")
	flags.StringVar(&c.Secure.Key, "key", "", "")
	flags.BoolVar(&c.Secure.InsecureTransport, "insecure-transport", true, "")
	flags.BoolVar(&c.Secure.InsecureSkipVerify, "insecure-skip-tls-verify", false, "")
	flags.StringVar(&c.Auth.Username, "user", "", "")
	flags.StringVar(&c.Auth.Password, "password", "", "")
	flags.StringVar(&c.Auth.Token, "auth-jwt-token", "", "")
	flags.DurationVar(&c.DialTimeout, "dial-timeout", 0, "")
	flags.DurationVar(&c.RequestTimeout, "command-timeout", 0, "")
	flags.DurationVar(&c.KeepAliveTime, "keepalive-time", 0, "")
	flags.DurationVar(&c.KeepAliveTimeout, "keepalive-timeout", 0, "")
	flags.StringVarP(&c.domain, "discovery-srv", "d", "", "")
	flags.StringVar(&c.serviceName, "discovery-srv-name", "", "")
	flags.BoolVar(&c.insecureDiscovery, "insecure-discovery", true, "")
	if err := flags.Parse(options); err != nil {
		return fmt.Errorf("STILLPROXY_EXPORT_OPTIONS: %w: give only etcdctl's connection flags, which \"stillproxy export --help\" lists", err)
	}
	if flags.NArg() > 0 {
		// The word is not quoted, as it may be half of a password.
		return errors.New("STILLPROXY_EXPORT_OPTIONS has a word that belongs to no flag: put commas, and no spaces, between endpoints")
	}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		rest, ours := strings.CutPrefix(name, "ETCDCTL_")
		switch flag := flags.Lookup(strings.ToLower(strings.ReplaceAll(rest, "_", "-"))); {
		case !ours || value == "" || rest == "API":
		case flag == nil:
			*warnings = append(*warnings, name+" is ignored, as it is none of etcdctl's connection settings")
		case !flag.Changed:
			if err := flags.Set(flag.Name, value); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
	}
	c.Endpoints = strings.Fields(strings.Join(c.Endpoints, " "))
	if c.Auth.Password == "" {
		c.Auth.Username, c.Auth.Password, _ = strings.Cut(c.Auth.Username, ":")
	}
	switch {
	case len(c.Endpoints) == 0:
		return errors.New("the list of etcd's endpoints is empty: set ETCDCTL_ENDPOINTS")
	case c.Auth.Username != "" && c.Auth.Password == "":
		return errors.New("etcd's user has no password: set ETCDCTL_PASSWORD")
	case (c.Secure.Cert == "") != (c.Secure.Key == ""):
		return errors.New("ETCDCTL_CERT and ETCDCTL_KEY go together: give both")
	}
	return nil
}

// config reads the certificates and asks DNS each time, as both may have changed.
func (c *connection) config() (*clientv3.Config, error) {
	spec := c.Clone()
	if c.domain != "" {
		found, err := srv.GetClient("etcd-client", c.domain, c.serviceName)
		if err != nil {
			return nil, err
		}
		spec.Endpoints = slices.DeleteFunc(found.Endpoints, func(url string) bool {
			return !c.insecureDiscovery && strings.HasPrefix(url, "http://")
		})
		if !c.insecureDiscovery {
			spec.Secure.ServerName = c.domain
		}
	}
	return clientv3.NewClientConfig(spec, zap.NewNop())
}

// member is a connection to one member of etcd. Given several, the client would go
// round them, also those without a leader, and resume a watch across a restore.
type member struct {
	*clientv3.Client
	url string
	kv  pb.KVClient
	// key is one that we may read, and patience how long an answer about it may take.
	key      []byte
	patience time.Duration
}

// connect asks all members, and returns the first that answers with a quorum behind it.
func (c *connection) connect(ctx context.Context, key []byte, patience time.Duration) (*member, error) {
	config, err := c.config()
	if err != nil {
		return nil, err
	}
	patience = max(patience, c.DialTimeout, c.RequestTimeout)
	config.Context, config.Logger, config.DialTimeout = ctx, zap.NewNop(), patience
	config.DialOptions = []grpc.DialOption{grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32))}
	won, failed := make(chan *member), make(chan string, len(config.Endpoints))
	race, decided := context.WithCancel(ctx)
	defer decided()
	for _, url := range config.Endpoints {
		go func() {
			m, err := dial(race, *config, &member{url: url, key: key, patience: patience})
			if err != nil {
				failed <- url + ": " + describe(err)
				return
			}
			select {
			case won <- m:
			case <-race.Done():
				failed <- url + ": " + describe(race.Err())
				_ = m.Close()
			}
		}()
	}
	var causes []string
	for range config.Endpoints {
		select {
		case m := <-won:
			return m, nil
		case cause := <-failed:
			causes = append(causes, cause)
		}
	}
	slices.Sort(causes)
	return nil, errors.New(cmp.Or(strings.Join(causes, "; "), "DNS names no member"))
}

func dial(ctx context.Context, config clientv3.Config, m *member) (_ *member, err error) {
	config.Endpoints = []string{m.url}
	if m.Client, err = clientv3.New(config); err != nil {
		return nil, err
	}
	// Unlike the client's own calls, these fail at once, and with the cause, where there is no connection.
	m.kv = pb.NewKVClient(m.ActiveConnection())
	if _, err = m.revision(ctx); err != nil {
		_ = m.Close()
	}
	return m, err
}

// revision returns the cluster's. A member can answer only while it is in touch with a leader.
// It asks in a transaction, so that in etcd's metrics only our lists count as reads.
func (m *member) revision(ctx context.Context) (int64, error) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), m.patience)
	defer cancel()
	count := &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: m.key, CountOnly: true}}
	answer, err := m.kv.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: count}}})
	if errors.Is(rpctypes.Error(err), rpctypes.ErrNoSpace) {
		// A full etcd 3.2 refuses even a transaction that only reads.
		plain, err := m.kv.Range(ctx, count.RequestRange)
		return plain.GetHeader().GetRevision(), err
	}
	return answer.GetHeader().GetRevision(), err
}

// describe leaves out gRPC's wrapping.
func describe(err error) string {
	return strings.ReplaceAll(status.Convert(err).Message(), context.DeadlineExceeded.Error(), "no answer in time")
}
