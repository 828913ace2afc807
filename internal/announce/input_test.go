package announce

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func TestKeyFilesAsPeopleSaveThem(t *testing.T) {
	read := func(text string) ([][]byte, error) {
		path := filepath.Join(t.TempDir(), "key")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		return readKeys(path)
	}
	plain, err := read("old secret\nnew")
	if saved, _ := read("\ufeffold secret \r\n\r\nnew\r\n"); err != nil || len(plain) != 2 || !reflect.DeepEqual(plain, saved) {
		t.Errorf("got %x and %x (%v)", plain, saved, err)
	}
	for text, want := range map[string]string{"\n": "has 0 lines", "s3cret\nb\nc": "has 3 lines", strings.Repeat("s3cret", 1000): "at most 4096 bytes"} {
		if _, err := read(text); !mentions(err, want) || mentions(err, "s3cret") {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestPacketsCutShortAreIgnored(t *testing.T) {
	mac := net.HardwareAddr{2, 0, 0, 0, 0, 1}
	for _, c := range []struct {
		from, to string
		parse    func([]byte, net.HardwareAddr) (message, bool)
	}{{"10.0.0.1", "10.0.0.2", parseARP}, {"fd00::1", "fd00::2", parseNDP}} {
		want := message{mac, netip.MustParseAddr(c.from), netip.MustParseAddr(c.to), true}
		data := question(mac, nil, want.sender, want.asks).data
		if got, ok := c.parse(data, mac); !ok || !reflect.DeepEqual(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
		for n := range data {
			if got, ok := c.parse(data[:n], mac); ok {
				t.Errorf("%d bytes gave %v", n, got)
			}
		}
	}
}
