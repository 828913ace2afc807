package source

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"stillproxy/internal/conditions"
	"stillproxy/internal/source/files"
	"stillproxy/internal/source/merge"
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

// world drives a merge with files and a clock that exist only in memory.
type world struct {
	t     checker
	state *merge.State
	now   time.Time
	files map[string]*files.Reading
	// dirMissing makes the source directory unreachable.
	dirMissing bool
	dirtySince time.Time
	gateways   merge.Gateways

	*Result
	reader reader
	wake   time.Time
}

// newWorld takes pairs of name and text.
func newWorld(t checker, settings string, texts ...string) *world {
	t.Helper()
	w := &world{t: t, now: time.Unix(1e9, 0), files: map[string]*files.Reading{}}
	w.putSettings(settings)
	w.put(texts...)
	w.start("")
	return w
}

// start is the start of a daemon, which remembers what is in dir.
func (w *world) start(dir string) {
	w.t.Helper()
	options := merge.Options{Defaults: files.ParseSettings(worldSettings, nil, nil), Gateways: w.gateways}
	settings := options.FirstSettings(w.files[worldSettings], nil)
	if w.state = merge.New(options, settings, nil); dir != "" {
		m := store.Recall(dir)
		m.Current = func(path string) *files.Content { return w.files[path].Valid() }
		last := m.Settings(worldSettings, nil)
		w.state = merge.New(options, cmp.Or(last, settings), m.ServiceCIDRs)
		if !m.Restore(w.state, last) {
			w.t.Fatalf("recalling: %v", m.Damage)
		}
	}
	w.reader = reader{state: w.state, scanner: files.NewScanner(nil), files: &files.Options{}, rollback: &store.Rollback{}, serving: w.state.Catalog.Size().Services > 0}
	w.reload(false)
}

// restart saves what is active, makes a change while the daemon is down, and starts again.
func (w *world) restart(path string, change func()) {
	w.t.Helper()
	dir := store.Dir{Path: path}
	if err := dir.Save(w.state.Outcome, w.rollback, store.Run{}); err != nil {
		w.t.Fatalf("saving: %v", err)
	}
	for path, r := range w.files {
		if c := r.Content; c != nil && c.Kind == files.Services {
			w.files[path] = &files.Reading{Content: files.ParseServices(path, c.Data), Modified: r.Modified}
		}
	}
	if change != nil {
		change()
	}
	w.start(path)
}

func (w *world) putSettings(text string) {
	w.files[worldSettings] = &files.Reading{Content: files.ParseSettings(worldSettings, []byte(text+"\n"), nil)}
}

// put takes pairs of name and text. No text deletes the file.
func (w *world) put(texts ...string) {
	w.t.Helper()
	for pair := range slices.Chunk(texts, 2) {
		path, data := filepath.Join(worldDir, pair[0]), []byte(pair[1])
		switch {
		case len(data) == 0:
			delete(w.files, path)
		case strings.HasSuffix(path, ".json"):
			objects, err := kube.ReadJSON(context.Background(), path, strings.NewReader(pair[1]))
			if err != nil {
				w.t.Fatalf("%v", err)
			}
			w.files[path] = &files.Reading{Content: &files.Content{Kind: files.Export, Format: "Kubernetes JSON", Identity: files.Sum(data), Objects: objects}, Modified: w.now}
		default:
			w.files[path] = &files.Reading{Content: files.ParseServices(path, data), Modified: w.now}
		}
	}
}

func (w *world) input() merge.Input {
	entries := []files.Entry{{Path: worldSettings, Reading: w.files[worldSettings]}}
	for _, path := range slices.Sorted(maps.Keys(w.files)) {
		if path != worldSettings && !w.dirMissing {
			entries = append(entries, files.Entry{Path: path, Reading: w.files[path]})
		}
	}
	if w.dirMissing {
		entries = append(entries, files.Entry{Path: worldDir, Reading: &files.Reading{State: files.Missing, Error: "no such directory"}, Unreachable: true})
	}
	l := files.Layout{Entries: entries}
	return merge.Input{View: files.View{Current: l, Next: l, DirtySince: w.dirtySince}, Now: w.now}
}

func (w *world) decide(reload, force bool) {
	in := w.input()
	in.Reload, in.Force = reload, force
	w.Result = w.reader.decide(in)
	w.wake = w.state.Wake
}

// edit is a change that file events report.
func (w *world) edit(texts ...string) {
	w.put(texts...)
	w.decide(false, false)
}

func (w *world) editSettings(text string) {
	w.putSettings(text)
	w.decide(false, false)
}

func (w *world) reload(force bool) { w.decide(true, force) }

// pass lets time go by, and decides only when the merge has asked for it.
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
		w.t.Fatalf("active: %q, want %q; problems: %v", got, want, w.allProblems())
	}
}

func (w *world) counts(want int) {
	w.t.Helper()
	if got := len(w.Catalog.Services()); got != want {
		w.t.Fatalf("%d services are active, want %d; problems: %v", got, want, w.allProblems())
	}
}

func (w *world) problems(want ...string) {
	w.t.Helper()
	if err := match(w.allProblems(), want); err != nil {
		w.t.Fatalf("problems: %v", err)
	}
}

func (w *world) warnings(want ...string) {
	w.t.Helper()
	if err := match(w.allWarnings(), want); err != nil {
		w.t.Fatalf("warnings: %v", err)
	}
}

func (r *Result) allProblems() []conditions.Condition {
	problems, _ := conditions.Split(r.Conditions)
	return problems
}

func (r *Result) allWarnings() []conditions.Condition {
	_, warnings := conditions.Split(r.Conditions)
	return warnings
}

func (r *Result) held() bool { return r.outcome.BlockedOf > 0 }

// match wants one message for each pattern, in which * stands for any text.
func match(got []conditions.Condition, want []string) error {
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

func published(revision int, summary string) string {
	return toml(summary) + fmt.Sprintf("[cluster]\nsource_revision = %d\n", revision)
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
