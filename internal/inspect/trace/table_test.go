package trace

import (
	"errors"
	"net/netip"
	"os"
	"testing"
	"time"

	"stillproxy/internal/netfilter"
	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
	"stillproxy/services"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// Before Linux 5.12 a table has no owner, and stays when its process is killed.
func TestATableThatIsLeftBehindStopsTracing(t *testing.T) {
	h := labtest.NewHost(t, lab.NFT)
	labtest.Check(t, h.Echo.Serve(8080), h.Do(func() error {
		table, err := openTable(0)
		if err != nil {
			return err
		}
		filter := Filter{Targets: []Target{{services.TCP, netip.MustParseAddr("127.0.0.1"), 8080, 8080, false}}}
		defer table.socket.Close()
		return table.fill(filter, 2*time.Second)
	}))
	var held *lab.Conn
	traced := func() (traced bool) {
		labtest.Check(t, h.Do(func() error {
			events, err := netfilter.SubscribeToTraces()
			if err != nil {
				return err
			}
			defer events.Close()
			if held == nil {
				held = labtest.Hold(t, h, lab.TCP("127.0.0.1:8080"))
			}
			err = errors.Join(held.Ask().Err, h.Ask(lab.TCP("127.0.0.1:8080")).Err)
			_, readErr := events.Drain(func(netfilter.Event) { traced = true })
			return errors.Join(err, readErr)
		}))
		return traced
	}
	if !traced() {
		t.Fatal("the table traces nothing")
	}
	labtest.Eventually(t, func() error {
		if traced() {
			return errors.New("the table still traces")
		}
		return nil
	})
	labtest.Check(t, h.Do(func() error {
		if removed, err := Cleanup(); !removed {
			return errors.Join(err, os.ErrNotExist)
		}
		return nil
	}))
}
