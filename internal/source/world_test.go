package source

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/source/store"
	"stillproxy/services"
	"stillproxy/services/kube"
)

// checker is what testing.T and rapid.T have in common.
type checker interface {
	Helper()
	Fatalf(format string, args ...any)
}

const (
	worldSettings = "/etc/stillproxy/stillproxy.toml"
	worldDir      = "/etc/stillproxy/services.d"
)

// world drives a ledger with files and a clock that exist only in memory.
type world struct {
	t       checker
	options Options
	ledger  *ledger
	now     time.Time
	files   map[string]*reading
	// dirMissing makes the source directory unreachable.
	dirMissing bool
	owedSince  time.Time

	*Result
	wake time.Time
}

// newWorld takes pairs of name and text.
func newWorld(t checker, settings string, files ...string) *world {
	t.Helper()
	w := &world{t: t, options: Options{ConfigPath: worldSettings}, now: time.Unix(1e9, 0), files: map[string]*reading{}}
	w.putSettings(settings)
	w.put(files...)
	w.start(nil)
	return w
}

// start is the start of a daemon, which remembers what is in dir.
func (w *world) start(dir *store.Dir) {
	w.t.Helper()
	s := newScanner(&w.options, nil)
	for path, r := range w.files {
		s.track(path).reading = r
	}
	w.ledger = newLedger(&w.options, s.defaults)
	w.ledger.settings = w.ledger.startingSettings(w.files[worldSettings])
	if dir != nil {
		m := openMemory(dir.Path())
		settings := m.recallSettings(s)
		if settings != nil {
			w.ledger.settings = settings
		}
		w.ledger.restore(m.recallFiles(s, settings), m.index.HeldOf)
		if m.fault != nil {
			w.t.Fatalf("recalling: %v", m.fault)
		}
	}
	w.reload(false)
}

// restart saves what is in force, makes a change while the daemon is down, and starts again.
func (w *world) restart(path string, change func()) {
	w.t.Helper()
	dir := store.At(path)
	if _, err := w.ledger.record().save(dir); err != nil {
		w.t.Fatalf("saving: %v", err)
	}
	for path, r := range w.files {
		if c := r.content; c != nil && c.kind == store.Services {
			w.files[path] = &reading{content: parseServices(path, c.data, c.identity), modified: r.modified}
		}
	}
	if change != nil {
		change()
	}
	w.start(dir)
}

func (w *world) putSettings(text string) {
	data := []byte(text + "\n")
	w.files[worldSettings] = &reading{content: parseSettings(worldSettings, data, string(store.SumOf(data)), w.options.Flags)}
}

// put takes pairs of name and text. No text deletes the file.
func (w *world) put(files ...string) {
	w.t.Helper()
	for pair := range slices.Chunk(files, 2) {
		path, data := filepath.Join(worldDir, pair[0]), []byte(pair[1])
		identity := string(store.SumOf(data))
		switch {
		case len(data) == 0:
			delete(w.files, path)
		case strings.HasSuffix(path, ".json"):
			objects, err := kube.ReadJSON(context.Background(), path, strings.NewReader(pair[1]))
			if err != nil {
				w.t.Fatalf("%v", err)
			}
			w.files[path] = &reading{content: &content{kind: store.Export, identity: identity, objects: objects}, modified: w.now}
		default:
			w.files[path] = &reading{content: parseServices(path, data, identity), modified: w.now}
		}
	}
}

func (w *world) decide(prompt, force bool) {
	entries := []entry{{path: worldSettings, reading: w.files[worldSettings]}}
	for _, path := range slices.Sorted(maps.Keys(w.files)) {
		if path != worldSettings && !w.dirMissing {
			entries = append(entries, entry{path: path, reading: w.files[path]})
		}
	}
	if w.dirMissing {
		entries = append(entries, entry{path: worldDir, reading: &reading{missing: true, fault: "no such directory"}, unreachable: true})
	}
	l := layout{entries: entries}
	w.Result, w.wake = w.ledger.decide(view{current: l, next: l, now: w.now, owedSince: w.owedSince, prompt: prompt, force: force, thorough: prompt})
}

// edit is a change that file events report.
func (w *world) edit(files ...string) {
	w.put(files...)
	w.decide(false, false)
}

func (w *world) editSettings(text string) {
	w.putSettings(text)
	w.decide(false, false)
}

func (w *world) reload(force bool) { w.decide(true, force) }

// pass lets time go by, and decides only when the ledger has asked for it.
func (w *world) pass(d time.Duration) {
	end := w.now.Add(d)
	for !w.wake.IsZero() && !w.wake.After(end) {
		w.now = w.wake
		w.decide(false, false)
	}
	w.now = end
}

func (w *world) serves(want string) {
	w.t.Helper()
	if got := summary(w.Catalog); got != want {
		w.t.Fatalf("in force: %q, want %q; problems: %v", got, want, w.Problems)
	}
}

func (w *world) counts(want int) {
	w.t.Helper()
	if got := len(w.Catalog.Services()); got != want {
		w.t.Fatalf("%d services are in force, want %d; problems: %v", got, want, w.Problems)
	}
}

func (w *world) problems(want ...string) {
	w.t.Helper()
	if err := match(w.Problems, want); err != nil {
		w.t.Fatalf("problems: %v", err)
	}
}

func (w *world) warnings(want ...string) {
	w.t.Helper()
	if err := match(w.Warnings, want); err != nil {
		w.t.Fatalf("warnings: %v", err)
	}
}

// match wants one message for each pattern, in which * stands for any text.
func match(got []services.Problem, want []string) error {
	if len(got) != len(want) {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	for i, pattern := range want {
		rest := got[i].Error()
		for part := range strings.SplitSeq(pattern, "*") {
			var found bool
			if _, rest, found = strings.Cut(rest, part); !found {
				return fmt.Errorf("got %q, want %q", got, want)
			}
		}
	}
	return nil
}

// summary gives "name@1>7" for a service at 172.21.0.1 with the endpoint 10.0.0.7.
func summary(c *services.Catalog) string {
	var parts []string
	for _, s := range c.Services() {
		part := fmt.Sprintf("%s@%d", s.Name.Name, s.ClusterIPs[0].As4()[3])
		for _, e := range s.Endpoints {
			part += fmt.Sprintf(">%d", e.Address.As4()[3])
		}
		parts = append(parts, part)
	}
	return strings.Join(parts, " ")
}

// eachInSummary reads what summary writes. The endpoint is empty if there is none.
func eachInSummary(text string, visit func(name, address, endpoint string)) {
	for field := range strings.FieldsSeq(text) {
		name, rest, _ := strings.Cut(field, "@")
		address, endpoint, _ := strings.Cut(rest, ">")
		if !strings.Contains(address, ".") {
			address = "172.21.0." + address
		}
		if endpoint != "" {
			endpoint = `"10.0.0.` + endpoint + `"`
		}
		visit(name, address, endpoint)
	}
}

// toml writes a service file with four lines to a service.
func toml(summary string) string {
	var text strings.Builder
	eachInSummary(summary, func(name, address, endpoint string) {
		fmt.Fprintf(&text, "[services.%s]\ncluster_ip = %q\nports = [80]\nendpoints = [%s]\n", name, address, endpoint)
	})
	return text.String() + "# end\n"
}

// objects writes Services, and their EndpointSlices, in JSON.
func objects(summary string, withServices, withSlices bool) string {
	var items []string
	eachInSummary(summary, func(name, address, endpoint string) {
		if withServices {
			items = append(items, fmt.Sprintf(`{"apiVersion":"v1","kind":"Service","metadata":{"name":%q},"spec":{"clusterIP":%q,"ports":[{"port":80}]}}`, name, address))
		}
		if withSlices && endpoint != "" {
			items = append(items, fmt.Sprintf(`{"apiVersion":"discovery.k8s.io/v1","kind":"EndpointSlice","addressType":"IPv4",`+
				`"metadata":{"name":"%s-1","labels":{"kubernetes.io/service-name":%[1]q}},"ports":[{"port":80}],"endpoints":[{"addresses":[%s]}]}`, name, endpoint))
		}
	})
	return `{"apiVersion":"v1","kind":"List","items":[` + strings.Join(items, ",") + "]}"
}

func exported(summary string) string { return objects(summary, true, true) }

// many is the summary of the services first to last, each with the endpoint given as ">7", or none.
func many(first, last int, endpoint string) string {
	var text strings.Builder
	for i := first; i <= last; i++ {
		fmt.Fprintf(&text, "s%03d@%d%s ", i, i, endpoint)
	}
	return strings.TrimSpace(text.String())
}

const (
	typo      = "[services.broken]]\n"
	withRange = `service_cidr = "172.21.0.0/16"` + "\n"
)
