package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"stillproxy/internal/testing/lab/labtest"
)

func TestNodesAsksNoPartOfAList(t *testing.T) {
	h := withNode(t, `nodes = ["10.62.66.224", "10.62.66.2544"]`)
	result := h.Stillproxy("nodes")
	expectText(t, fmt.Sprint(result.Code, " ", result.Stdout, result.Stderr), `\A1 error: .*"10.62.66.2544" is not`, "may be incomplete")
}

// An export is stale just when its master is down.
func TestNodesOfAStaleExportAreAsked(t *testing.T) {
	h := withNode(t, `stale_after = "1h"`)
	then := time.Now().Add(-2 * time.Hour)
	labtest.Check(t, h.WriteSource("nodes.json", `{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "master"},
		"status": {"addresses": [{"type": "InternalIP", "address": "10.62.66.254"}]}}`), os.Chtimes(filepath.Join(h.SourceDir(), "nodes.json"), then, then))
	result := h.Stillproxy("nodes")
	expectText(t, result.Stdout+result.Stderr, `^master +10.62.66.254:10256 +down`, `^warning: .*the export is stale`)
}
