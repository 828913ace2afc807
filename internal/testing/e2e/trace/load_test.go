package trace_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestABulkTransferShowsNoDrop(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		const size = 32 << 20
		listener, err := l.B1.Listen("tcp", ":81")
		labtest.Check(t, err)
		defer listener.Close()
		r := start(t, l.NodeA, "closed")
		for _, to := range []string{"172.21.1.4:81", "[fd00:21::4]:81"} {
			client, err := l.A1.Dial("tcp", to)
			labtest.Check(t, err)
			defer client.Close()
			server, err := listener.Accept()
			labtest.Check(t, err)
			defer server.Close()
			go func() { _, _ = server.Write(make([]byte, size)) }()
			labtest.Check(t, client.SetDeadline(time.Now().Add(lab.Patience)))
			_, err = io.CopyN(io.Discard, client, size)
			labtest.Check(t, err)
		}
		r.end(t, 0, "2 connections: 2 answered")
	})
}

func TestAServiceOfManyEndpointsAndARangeOfPorts(t *testing.T) {
	eachCluster(t, func(t *testing.T, l *lab.Lab) {
		var many strings.Builder
		for i := range 5000 {
			fmt.Fprintf(&many, `"10.9.%d.%d:%d", `, i/250, i%250+1, 10000+i%500)
		}
		// The files are only read, so the packets below are those that another node would send.
		labtest.Check(t, l.NodeB.WriteSource("more.toml", `[services.many]
cluster_ip = "172.21.2.1"
ports = [80]
endpoints = [`+many.String()+`"172.20.10.130:8080"]
[services.range]
cluster_ip = "172.21.2.2"
ports = ["9000-9100"]
endpoints = ["172.20.10.130"]`))
		for service, want := range map[string]string{"many": "172.20.10.130:8080: answered * 1 connection:", "range": "2 connections:", "range:9001": "172.20.10.130:9001: answered * 1 connection:"} {
			r := start(t, l.NodeB, service)
			for _, port := range []string{"8080", "9000", "9001"} {
				answered(t, l.A1, lab.TCP("172.20.10.130:"+port))
			}
			r.end(t, 0, strings.Split(want, " * ")...)
		}
	})
}
