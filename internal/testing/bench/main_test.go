package main

import (
	"strings"
	"testing"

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
