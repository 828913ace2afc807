package main

import (
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"stillproxy/internal/testing/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

func TestWithoutKubernetesStillproxyIsMeasuredAlone(t *testing.T) {
	if err := missingKube(t.TempDir()); err == nil || !strings.Contains(err.Error(), "kube-proxy is missing") {
		t.Errorf("an empty directory gives %v", err)
	}
	labtest.NeedRoot(t)
	labtest.NeedTools(t, "iptables")
	o := options{sizes: []int{servicesPerFile}, runs: 1, parts: []string{"start"}, binary: labtest.Binary(t)}
	var all results
	labtest.Check(t, measureSize(o, servicesPerFile, &all))
	for col, want := range map[column]bool{kubeProxy: false, onLegacy: true, onNFT: true, native: true} {
		if _, _, _, got := all.spread(cell{start, servicesPerFile, col}); got != want {
			t.Errorf("%s has a figure: %v, want %v\n%s", columnNames[col], got, want, all.table())
		}
	}
}

func TestEveryShapeIsValidInput(t *testing.T) {
	for _, shape := range shapes {
		c, dir := newCatalog(), t.TempDir()
		shape.build(c, shape.large/100)
		labtest.Check(t, c.writeTo(dir))
		check := exec.Command(labtest.Binary(t), "check", "--config", filepath.Join(dir, "stillproxy.toml"))
		if output, err := check.CombinedOutput(); err != nil {
			t.Errorf("%s: %v\n%s", shape.name, err, output)
		}
	}
}

func TestAShapeIsJudgedForItsSizeAndGrowth(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		size         int
		small, large time.Duration
		failure      error
		want         string
	}{
		"dearer, but as much larger": {4000, 100 * ms, 800 * ms, nil, "0.800 (2.0, 8)"},
		"dear for its size":          {1000, 100 * ms, 400 * ms, nil, "**0.400 (4.0, 4)**"},
		"quadratic":                  {1000, 10 * ms, 200 * ms, nil, "**0.200 (2.0, 20)**"},
		"too cheap to matter":        {1000, 2 * ms, 40 * ms, nil, "0.040 (0.4, 20)"},
		"quick, but did no work":     {1000, 10 * ms, 20 * ms, errors.New("exit status 1"), "**failed**"},
	} {
		var r shapeResults
		plain, other := shapes[0], shapes[1]
		r.add(trialID{plain.name, native, plain.large}, "start", 1000, 100*ms, nil)
		r.add(trialID{other.name, native, other.large / 10}, "start", c.size/10, c.small, nil)
		r.add(trialID{other.name, native, other.large}, "start", c.size, c.large, c.failure)
		if got := r.figure(other, native, "start").String(); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
