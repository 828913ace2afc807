package tomlfile

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"stillproxy/services"
)

const (
	publishedHead = "[cluster]\nsource_revision = 9007199254740993\n"
	goodService   = "[services.good]\ncluster_ip = \"10.0.0.1\"\nports = [80]\n"
)

func TestAPublishedClusterReadsBackInFull(t *testing.T) {
	document := mustParse(t, publishedHead+`service_cidr = "10.0.0.0/24"
added_service_cidr = "10.0.0.0/24"
nodes = [{ name = "a", zone = "east" }]
`+goodService)
	var text strings.Builder
	if err := Write(&text, document.Services, document.Cluster); err != nil {
		t.Fatal(err)
	}
	if again := mustParse(t, text.String()).Cluster; again.SourceRevision != 9007199254740993 || !reflect.DeepEqual(again, document.Cluster) {
		t.Errorf("got %+v from\n%s", again, &text)
	}
	if a, b := services.NewCatalog(document.Services, document.Cluster), services.NewCatalog(document.Services, services.Cluster{}); a.Revision() != b.Revision() {
		t.Error("the source revision is part of the revision")
	}
}

func TestInAPublishedFileABadServiceOrNodeCostsOnlyItself(t *testing.T) {
	const bad = 300 // more than a file reports of problems
	var text strings.Builder
	for i := range bad {
		fmt.Fprintf(&text, "[services.bad%d]\ncluster_ip = \"10.0.1.1\"\nports = [80]\nkey_of_a_later_release = 1\n", i)
	}
	document, problems := Parse("a.toml", []byte(text.String()+goodService+publishedHead+`nodes = ["nonsense", "10.2.0.1"]`))
	if len(problems) > 0 || len(document.Services) != 1 || len(document.Cluster.Nodes) != 1 || len(document.Warnings) != bad+1 {
		t.Fatalf("problems %v, %d services, nodes %v, %d warnings", problems, len(document.Services), document.Cluster.Nodes, len(document.Warnings))
	}
	if w := document.Warnings[0]; w.Service != "default/bad0" || w.Line != 4 {
		t.Errorf("the first warning is %v", w)
	}
}

func TestABrokenPublishedFileIsInvalid(t *testing.T) {
	for _, text := range []string{
		publishedHead + goodService + "endpoints = [\"10.1.",
		publishedHead + "service_cidr = \"nonsense\"\n" + goodService,
		"[cluster]\nsource_revision = 0\n" + goodService,
		goodService + "[cluster]\nsource_revision = \"new\"\n",
	} {
		if _, problems := Parse("a.toml", []byte(text)); len(problems) == 0 {
			t.Errorf("no problem with\n%s", text)
		}
	}
}
