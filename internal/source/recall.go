package source

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"stillproxy/internal/config"
	"stillproxy/internal/source/store"
	"stillproxy/services"
	"stillproxy/services/kube"
	"stillproxy/services/tomlfile"
)

// memory is the state directory as it was found at start.
type memory struct {
	dir   *store.Dir
	index store.Index
	fault error // the first thing that could not be read
}

func openMemory(path string) *memory {
	m := &memory{dir: store.At(path)}
	m.index, m.fault = m.dir.Index()
	return m
}

func (m *memory) warnings() []services.Problem {
	switch {
	case m == nil || m.fault == nil:
		return nil
	case errors.Is(m.fault, store.ErrNewer):
		return []services.Problem{{File: m.dir.Path(), Message: fmt.Sprintf("the last good definitions in state_dir are not used, as %v", m.fault)}}
	}
	return []services.Problem{damaged(m.dir, m.fault.Error())}
}

func damaged(dir *store.Dir, how string) services.Problem {
	return services.Problem{File: dir.Path(), Message: "state_dir was damaged (" + how + "): the daemon writes it anew from the sources; check the disk if this comes back"}
}

// CheckSettingsFile refuses a start without the settings file that is required,
// or that the last run had. Last good settings would count their sources from
// the wrong path, find none, and remove the services.
func (o Options) CheckSettingsFile() error {
	if _, err := os.Stat(o.ConfigPath); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	defaults, _, _ := config.Parse(o.ConfigPath, nil, o.Flags)
	files := openMemory(defaults.StateDir).index.Files
	i := slices.IndexFunc(files, func(f store.File) bool { return f.Kind == store.Settings })
	switch {
	case i >= 0 && files[i].Path == o.ConfigPath, i < 0 && !o.ConfigRequired:
		return nil
	case o.ConfigRequired:
		return fmt.Errorf("the settings file %s does not exist, so nothing was changed: put it in place, or correct --config", o.ConfigPath)
	}
	return fmt.Errorf("the last run had the settings file %s, and %s does not exist, so nothing was changed: give --config, or make that file", files[i].Path, o.ConfigPath)
}

// recallSettings returns the last good settings, or nil.
func (m *memory) recallSettings(s *scanner) *content {
	i := slices.IndexFunc(m.index.Files, func(f store.File) bool { return f.Kind == store.Settings })
	if i < 0 {
		return nil
	}
	// They belong to the settings file of today, whatever it was called then.
	m.index.Files[i].Path = s.options.ConfigPath
	c, err := m.content(m.index.Files[i], s)
	m.fault = cmp.Or(m.fault, err)
	return c
}

// content returns a file's last good content. If the file still holds it, as is
// usual, the stored copy is not even opened.
func (m *memory) content(f store.File, s *scanner) (*content, error) {
	if f.Content == "" {
		return nil, nil
	}
	if t := s.files[f.Path]; t != nil && t.reading != nil {
		if c := t.reading.content; c != nil && len(c.problems) == 0 && c.kind == f.Kind && c.identity == f.Identity && f.Identity != "" {
			c.stored = f.Content
			return c, nil
		}
	}
	data, err := m.dir.Content(f.Content)
	if err != nil {
		return nil, err
	}
	var c *content
	switch f.Kind {
	case store.Settings:
		c = parseSettings(f.Path, data, f.Identity, s.options.Flags)
	case store.Services:
		c = parseServices(f.Path, data, f.Identity)
	case store.Export:
		c = &content{kind: f.Kind, format: f.Format, identity: f.Identity, objects: new(kube.Objects), completed: true}
		err = json.Unmarshal(data, c.objects)
	default:
		err = fmt.Errorf("it holds content of the unknown kind %q", f.Kind)
	}
	if err != nil {
		return nil, err
	}
	// Should this release be stricter than the one that wrote it, the rest still serves.
	c.problems, c.stored = nil, f.Content
	return c, nil
}

// remembered is one file as it stood when the daemon last ran.
type remembered struct {
	path    string
	good    *content
	heldAs  string
	leftOut []services.Name
	kept    []*services.Service
}

func (m *memory) recallFiles(s *scanner, settings *content) []remembered {
	files, faults := make([]remembered, len(m.index.Files)), make([]error, len(m.index.Files))
	inParallel(len(files), func(i int) {
		f := m.index.Files[i]
		files[i] = remembered{path: f.Path, heldAs: f.Held, leftOut: f.LeftOut, good: settings}
		if f.Kind != store.Settings {
			files[i].good, faults[i] = m.content(f, s)
		}
		if f.Kept == "" {
			return
		}
		data, err := m.dir.Content(f.Kept)
		if faults[i] = cmp.Or(faults[i], err); err == nil {
			document, problems := tomlfile.Parse(f.Path, data)
			if len(problems) > 0 {
				faults[i] = cmp.Or(faults[i], fmt.Errorf("what it keeps of %s cannot be read in full: %s", f.Path, problems[0].Message))
			}
			for _, service := range document.Services {
				service.Origin = services.Origin{File: f.Path} // the lines are not those of the source
			}
			files[i].kept = document.Services
		}
	})
	m.fault = cmp.Or(m.fault, cmp.Or(faults...))
	return files
}

// restore makes a new ledger stand as the last one did, under the settings
// that it has been given.
func (l *ledger) restore(files []remembered, heldOf int) {
	p := &plan{ledger: l}
	for _, f := range files {
		p.slots = append(p.slots, &slot{file: file{path: f.path, good: f.good, heldAs: f.heldAs}, before: noFile})
	}
	p.joinExports()
	p.gatherCluster()
	p.rules = l.rulesFor(l.settings.settings, p.cluster.ServiceCIDRs)
	p.judge()

	changes := map[services.Name]*definition{}
	for i, s := range p.slots {
		leftOut := map[services.Name]bool{}
		for _, name := range files[i].leftOut {
			leftOut[name] = true
		}
		wanted := slices.DeleteFunc(slices.Clone(s.offer.definitions), func(d *definition) bool { return leftOut[d.base.Name] })
		// What was in force stays so, even if other flags make it invalid here.
		for _, base := range slices.Concat(files[i].kept, s.invalidBut(leftOut)) {
			d, _, _ := l.define(base, s.path, p.rules)
			if problems, _ := d.service.Validate(); len(problems) == 0 {
				wanted = append(wanted, d)
			}
		}
		for _, d := range wanted {
			if holder, _ := l.claims.Add(d.service); holder == nil {
				s.placed, changes[d.base.Name] = append(s.placed, d), d
			}
		}
		s.settled = len(leftOut)+len(files[i].kept)+len(s.offer.invalid) == 0 && len(s.placed) == len(wanted)
		restored := s.file
		l.files = append(l.files, &restored)
	}
	l.inForce, l.rules, l.heldOf, l.serving = changes, p.rules, heldOf, len(changes) > 0
	l.catalog = services.NewCatalog(changed(nil, changes), p.cluster, nil)
}

func (s *slot) invalidBut(leftOut map[services.Name]bool) (list []*services.Service) {
	invalid := map[services.Name]bool{}
	for _, name := range s.offer.invalid {
		if !leftOut[name] {
			invalid[name] = true
		}
	}
	if len(invalid) == 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.document.Services), func(s *services.Service) bool { return !invalid[s.Name] })
}
