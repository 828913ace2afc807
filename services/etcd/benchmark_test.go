package etcd_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kuberuntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/intstr"

	"stillproxy/services/etcd"
	"stillproxy/services/kube"
)

// cluster writes n services of five pods as the API server and its controllers
// would, with each slice and Endpoints object in some revisions.
//
//nolint:staticcheck // Kubernetes still writes the deprecated Endpoints objects
func cluster(b *testing.B, n, revisions int, put put) {
	store := func(key, apiVersion, kind string, object interface{ Marshal() ([]byte, error) }) {
		raw, err := object.Marshal()
		check(b, err)
		envelope, err := (&kuberuntime.Unknown{TypeMeta: kuberuntime.TypeMeta{APIVersion: apiVersion, Kind: kind}, Raw: raw}).Marshal()
		check(b, err)
		put("/registry/"+key, append([]byte("k8s\x00"), envelope...))
	}
	const uid = "41550566-f56f-419f-a9e5-b89a8d2e516a"
	now := metav1.Now()
	managed := &metav1.FieldsV1{}
	check(b, managed.UnmarshalJSON([]byte(`{`+strings.Repeat(`"f:someField":{},`, 24)+`".":{}}`)))
	for revision := range revisions {
		for i := range n {
			name := fmt.Sprint("service-", i)
			meta := metav1.ObjectMeta{
				Name: name, Namespace: "shop", UID: uid, CreationTimestamp: now,
				Labels:        map[string]string{"app": name, discoveryv1.LabelServiceName: name, discoveryv1.LabelManagedBy: "endpointslice-controller.k8s.io"},
				ManagedFields: []metav1.ManagedFieldsEntry{{Manager: "kube-controller-manager", Operation: "Update", APIVersion: "v1", Time: &now, FieldsType: "FieldsV1", FieldsV1: managed}},
			}
			if ip := fmt.Sprintf("10.0.%d.%d", i/250, 1+i%250); revision == 0 {
				store("services/specs/shop/"+name, "v1", "Service", &corev1.Service{ObjectMeta: meta, Spec: corev1.ServiceSpec{
					Type: "ClusterIP", ClusterIP: ip, ClusterIPs: []string{ip}, SessionAffinity: "None", Selector: map[string]string{"app": name},
					Ports: []corev1.ServicePort{{Name: "http", Protocol: "TCP", Port: 80, TargetPort: intstr.FromInt32(8080)}},
				}})
			}
			slice := &discoveryv1.EndpointSlice{ObjectMeta: meta, AddressType: "IPv4", Ports: []discoveryv1.EndpointPort{{Name: new("http"), Port: new(int32(8080))}}}
			subset := corev1.EndpointSubset{Ports: []corev1.EndpointPort{{Name: "http", Port: 8080}}}
			for j := range 5 {
				ip, node := fmt.Sprintf("10.%d.%d.%d", 1+j, i/250, 1+i%250), fmt.Sprint("node-", (i+j)%100)
				pod := &corev1.ObjectReference{Kind: "Pod", Namespace: "shop", Name: fmt.Sprint(name, "-7d4b9c8f6d-", j), UID: uid}
				conditions := discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)}
				slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{ip}, NodeName: &node, TargetRef: pod, Conditions: conditions})
				subset.Addresses = append(subset.Addresses, corev1.EndpointAddress{IP: ip, NodeName: &node, TargetRef: pod})
			}
			store("endpointslices/shop/"+name+"-x", "discovery.k8s.io/v1", "EndpointSlice", slice)
			store("services/endpoints/shop/"+name, "v1", "Endpoints", &corev1.Endpoints{ObjectMeta: meta, Subsets: []corev1.EndpointSubset{subset}})
		}
	}
}

// reportCPU gives a figure that depends less than the elapsed time on what else the machine does.
func reportCPU(b *testing.B) (done func()) {
	used := func() time.Duration {
		var usage syscall.Rusage
		check(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	runtime.GC()
	before := used()
	return func() { b.ReportMetric(float64((used()-before).Milliseconds())/float64(b.N), "cpu-ms/op") }
}

func BenchmarkSnapshotOfServices(b *testing.B) {
	for _, n := range []int{1000, 10_000} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			path := seal(b, build(b, func(put put) { cluster(b, n, 3, put) }))
			info, err := os.Stat(path)
			check(b, err)
			b.SetBytes(info.Size())
			defer reportCPU(b)()
			for b.Loop() {
				if d, err := readDatabase(b, path, quiet); err != nil || len(d.Services) != n || len(d.Services[0].Endpoints) != 5 {
					b.Fatalf("wrong result, or error %v", err)
				}
			}
		})
	}
}

func BenchmarkDumpOfServices(b *testing.B) {
	const n = 10_000
	var kvs []*mvccpb.KeyValue
	cluster(b, n, 1, func(key string, value []byte) { kvs = append(kvs, &mvccpb.KeyValue{Key: []byte(key), Value: value}) })
	dump, err := json.Marshal(map[string]any{"kvs": kvs})
	check(b, err)
	b.SetBytes(int64(len(dump)))
	defer reportCPU(b)()
	for b.Loop() {
		objects, err := etcd.ReadDump(b.Context(), bytes.NewReader(dump), kube.Request{File: "a.json"})
		if err != nil || len(kube.Join([]*kube.Objects{objects})[0].Services) != n {
			b.Fatalf("wrong result, or error %v", err)
		}
	}
}

// BenchmarkGibibyteOfOtherKeys shows that memory follows the services, not the file.
func BenchmarkGibibyteOfOtherKeys(b *testing.B) {
	path := seal(b, build(b, func(put put) {
		cluster(b, 100, 1, put)
		for i, size := 0, 0; size < 1<<30; i++ {
			value := make([]byte, 500+i*7919%4000)
			if i%1000 == 0 {
				value = make([]byte, 1<<20)
			}
			put(fmt.Sprint("/registry/secrets/shop/secret-", i), value)
			size += len(value)
		}
	}))
	runtime.GC()
	debug.FreeOSMemory()
	stop := watchMemory(b)
	for b.Loop() {
		if d, err := readDatabase(b, path, quiet); err != nil || len(d.Services) != 100 {
			b.Fatalf("wrong result, or error %v", err)
		}
	}
	heap, resident := stop()
	b.ReportMetric(float64(heap)/1e6, "peak-heap-MB")
	b.ReportMetric(float64(resident)/1e6, "peak-resident-MB")
	if heap > 150e6 {
		b.Errorf("the heap reached %d bytes", heap)
	}
}

var residentLine = regexp.MustCompile(`VmRSS:\s*(\d+) kB`)

func watchMemory(b *testing.B) (stop func() (heap, resident uint64)) {
	var heap, resident uint64
	var watching sync.WaitGroup
	done := make(chan struct{})
	watching.Go(func() {
		sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		for {
			metrics.Read(sample)
			status, err := os.ReadFile("/proc/self/status")
			if err != nil {
				b.Error(err)
				return
			}
			kB, _ := strconv.ParseUint(string(residentLine.FindSubmatch(status)[1]), 10, 64)
			heap, resident = max(heap, sample[0].Value.Uint64()), max(resident, kB<<10)
			select {
			case <-done:
				return
			case <-time.After(5 * time.Millisecond):
			}
		}
	})
	return func() (uint64, uint64) {
		close(done)
		watching.Wait()
		return heap, resident
	}
}
