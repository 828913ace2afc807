package samples

import (
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

var baseline = flag.String("baseline", "", "a stillproxy that logs no samples, for BenchmarkCost")

const measured = `
[services.sink]
cluster_ip = "172.21.1.1"
ports = [{ port = 80, target_port = 7000 }]
endpoints = ["172.20.10.67"]

[services.failing]
cluster_ip = "172.21.1.2"
ports = [{ port = "3000-3299" }]
endpoints = ["172.20.10.130", "172.20.10.131"]
`

func sinkLab(b *testing.B, backend lab.Backend, binary string) (*lab.Lab, *lab.Daemon) {
	l := labtest.New(b, lab.Options{Backend: backend, Binary: lab.Prebuilt(binary)})
	labtest.Check(b, l.NodeA.WriteSource("measured.toml", measured))
	listener, err := l.A2.Listen("tcp", ":7000")
	labtest.Check(b, err)
	b.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = io.Copy(io.Discard, conn)
			conn.Close()
		}
	}()
	return l, labtest.Start(b, l.NodeA)
}

// cpuTime returns what work costs by a clock. The kernel takes a packet through all the lab's hosts on the thread that sends it.
func cpuTime(clock int32, work func() error) (float64, error) {
	var before, after unix.Timespec
	_ = unix.ClockGettime(clock, &before)
	err := work()
	_ = unix.ClockGettime(clock, &after)
	return float64(after.Nano() - before.Nano()), err
}

// useSink returns the CPU time of one connect(), or with bulk that of then sending and receiving it.
func useSink(bulk []byte) (float64, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	conn := os.NewFile(uintptr(fd), "sink")
	defer conn.Close()
	sink := &unix.SockaddrInet4{Addr: [4]byte{172, 21, 1, 1}, Port: 80}
	took, err := cpuTime(unix.CLOCK_THREAD_CPUTIME_ID, func() error { return unix.Connect(fd, sink) })
	if err != nil || bulk == nil {
		return took, err
	}
	return cpuTime(unix.CLOCK_PROCESS_CPUTIME_ID, func() error {
		_, err := conn.Write(bulk)
		_ = unix.Shutdown(fd, unix.SHUT_WR)
		_, _ = io.Copy(io.Discard, conn) // until the sink has read all
		return err
	})
}

// BenchmarkCost measures what the rules that watch connections cost.
func BenchmarkCost(b *testing.B) {
	if *baseline == "" {
		b.Skip("needs -baseline")
	}
	for _, backend := range lab.Backends {
		b.Run(string(backend), func(b *testing.B) {
			without, _ := sinkLab(b, backend, *baseline)
			with, daemon := sinkLab(b, backend, labtest.StaticBinary(b))
			for name, bulk := range map[string][]byte{"connect": nil, "bulk": make([]byte, 4<<20)} {
				var ratios []float64
				for range 300 {
					var medians [2]float64
					for i, l := range []*lab.Lab{without, with} {
						times := make([]float64, max(1, 25-len(bulk)))
						labtest.Check(b, l.A1.Do(func() (err error) {
							for i := 0; i < len(times) && err == nil; i++ {
								times[i], err = useSink(bulk)
							}
							return err
						}))
						medians[i] = median(times)
					}
					ratios = append(ratios, medians[1]/medians[0])
				}
				b.ReportMetric(100*(median(ratios)-1), "%more/"+name)
			}
			flood(b, with, daemon)
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// flood has 20 clients dial 300 ports for five seconds. A third each refuse, stay silent, and are dropped on the node.
func flood(b *testing.B, l *lab.Lab, daemon *lab.Daemon) {
	labtest.Shell(b, l.A1, "for i in $(seq 100 119); do ip address add 172.20.10.$i/26 dev eth0; done")
	labtest.Shell(b, l.NodeA, "iptables -I FORWARD -p tcp --dport 3000:3099 -j DROP")
	labtest.Shell(b, l.NodeB, "iptables -I FORWARD -p tcp --dport 3100:3199 -j DROP")
	busy := func() (total time.Duration) {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", daemon.PID()))
		for _, path := range threads {
			var ran time.Duration
			text, _ := os.ReadFile(path)
			_, _ = fmt.Sscan(string(text), &ran)
			total += ran
		}
		return total
	}
	began, before, sent := time.Now(), busy(), 0
	labtest.Check(b, l.A1.Do(func() error {
		// Each socket stays open long enough to send its SYN again.
		var open [8000]*os.File
		defer func() {
			for _, socket := range open {
				socket.Close()
			}
		}()
		for ; time.Since(began) < 5*time.Second; sent++ {
			time.Sleep(time.Until(began.Add(time.Duration(sent) * time.Second / 5000)))
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			_ = unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{172, 20, 10, byte(100 + sent/7%20)}})
			_ = unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{172, 21, 1, 2}, Port: 3000 + sent%300})
			open[sent%len(open)].Close()
			open[sent%len(open)] = os.NewFile(uintptr(fd), "flood")
		}
		return nil
	}))
	b.ReportMetric(100*float64(busy()-before)/float64(time.Since(began)), "%core/flood")
	b.ReportMetric(float64(sent)/5, "failures/s")
}
