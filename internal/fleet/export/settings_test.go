package export

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
)

func TestEtcdctlsFlagsAndVariables(t *testing.T) {
	for _, test := range []struct{ options, variable, want string }{
		{"", "ETCDCTL_API=3", "[127.0.0.1:2379] : []"},
		{"", "ETCDCTL_ENDPOINTS=a:1, b:2,", "[a:1 b:2]"},
		{"--endpoints c:3", "ETCDCTL_ENDPOINTS=a:1", "[c:3]"},
		{"--user=me", "ETCDCTL_PASSWORD=a:b", "me:a:b"},
		{"", "ETCDCTL_CA_FILE=x", "ETCDCTL_CA_FILE is ignored"},
		{"--user=me", "ETCDCTL_API=3", "has no password"},
		{"--limit=5", "ETCDCTL_API=3", "unknown flag: --limit"},
		{"--endpoints a:1, b:2", "ETCDCTL_API=3", "belongs to no flag"},
		{"", "ETCDCTL_DIAL_TIMEOUT=soon", "ETCDCTL_DIAL_TIMEOUT: invalid"},
	} {
		t.Run(test.want, func(t *testing.T) {
			name, value, _ := strings.Cut(test.variable, "=")
			t.Setenv(name, value)
			t.Setenv("STILLPROXY_EXPORT_OPTIONS", test.options)
			e, err := New(filepath.Join(t.TempDir(), "export.json"), false)
			got := fmt.Sprint(err)
			if err == nil {
				got = fmt.Sprintf("%v %s:%s %v", e.etcd.Endpoints, e.etcd.Auth.Username, e.etcd.Auth.Password, e.Warnings)
			}
			if !strings.Contains(got, test.want) {
				t.Errorf("got %s", got)
			}
		})
	}
}
