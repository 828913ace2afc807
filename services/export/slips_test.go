package export_test

import (
	"errors"
	"strings"
	"testing"

	"stillproxy/internal/conditions"
	"stillproxy/services/export"
)

const webManifest = `apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: shop
spec:
  clusterIP: 10.0.0.1
  ports:
  - port: 53
    protocol: UDP
`

func webWith(old, replacement string) string {
	return strings.ReplaceAll(webManifest, old, replacement)
}

func expectRefusal(t *testing.T, name, text string, line int, want string) {
	t.Helper()
	if !export.Recognise(name, []byte(text)) {
		t.Errorf("%s is taken for TOML", name)
	}
	_, _, err := read(t, name, []byte(text))
	problem, ok := errors.AsType[conditions.Condition](err)
	if !ok || line != 0 && problem.Line != line || !strings.Contains(problem.Message, want) || strings.Contains(problem.Message, canary) {
		t.Errorf("%s: got %v, want line %d and %q", name, err, line, want)
	}
}

func TestSlipsInManifestsAreNamed(t *testing.T) {
	const template, tab, oddSpace = "unrendered Helm", "indented with a tab", "no-break space"
	for name, test := range map[string]struct {
		text string
		line int
		want string
	}{
		"placeholder that parses.yaml": {webWith("53", "{{ .Values.CANARY }}"), 9, template},
		"placeholder in a name.yaml":   {webWith("web", "{{ .Release.Name }}-web"), 4, template},
		"include.yaml":                 {webWith("  namespace: shop", "  labels:\n    {{- include \"labels\" . | nindent 4 }}"), 6, template},
		"quoted include.yaml":          {webWith("web", `"{{ include "name" . }}"`), 4, template},
		"Latin-1.yaml":                 {webWith("  namespace", "\xa0\xa0namespace"), 5, oddSpace},
		"condition.yaml":               {"{{- if .Values.on }}\n" + webManifest + "{{- end }}\n", 1, template},
		"condition.tpl":                {"{{- if .Values.on }}\n" + webManifest + "{{- end }}\n", 1, template},
		"loop.yaml.j2":                 {webWith("  - port", "{% for p in ports %}\n  - port"), 9, template},
		"placeholder.json":             {"{\"kind\": \"Service\",\n\"spec\": {\"ports\": [{\"port\": {{ port }}}]}}", 2, template},
		"all tabs.yaml":                {webWith("  ", "\t"), 4, tab},
		"one tab.yaml":                 {webWith("    protocol", "  \tprotocol"), 10, tab},
		"all no-break.yaml":            {webWith("  ", "\u00a0\u00a0"), 4, oddSpace},
		"every other no-break.yaml":    {webWith("  ", "\u00a0 "), 4, oddSpace},
		"lost protocol.yaml":           {webWith("    protocol", "\u00a0\u00a0\u00a0\u00a0protocol"), 10, oddSpace},
		"after a colon.yaml":           {webWith("name: ", "name:\u00a0"), 4, oddSpace},
		"after a dash.yaml":            {webWith("- ", "-\u00a0"), 9, oddSpace},
		"ideographic.yaml":             {webWith("  namespace", "\u3000namespace"), 5, oddSpace},
		"no-break.json":                {"{\n\u00a0\u00a0\"kind\": \"List\"}", 2, oddSpace},
		"curly.json":                   {"{\"kind\":\n“List”}", 2, "curly"},
		"other fault.yaml":             {webWith("spec:", "  annotations:\n    a: |\n      {{ x }}\n      \ty\nspec: 'open"), 0, "not valid YAML ("},
	} {
		expectRefusal(t, name, test.text, test.line, test.want)
	}
}

func TestTextInValuesIsNoSlip(t *testing.T) {
	annotations := "  annotations:\n    a: |\n      {{ x }}\n      \ty\n      \u00a0z: 1\n      ```\n    b: '{{ x }}'\n    c: a\u00a0b {{ x }}\nspec:"
	if d := document(t, "a.yaml", []byte(webWith("spec:", annotations))); len(d.Services) != 1 || len(d.Warnings) > 0 {
		t.Errorf("services %v, warnings %v", d.Services, d.Warnings)
	}
}

func TestFilesWithoutObjectsGetOneMessage(t *testing.T) {
	const describe = "Name:        web\nNamespace:   shop\nLabels:      app=web\n             tier=CANARY\n"
	for name, text := range map[string]string{
		"describe":             describe,
		"describe two ports":   describe + "Port:  http  80/TCP\nPort:  https  443/TCP\n",
		"describe annotations": describe + "Annotations:  a: b\n",
		"describe with tabs":   "Name:\t\tweb\nLabels:\t\ta=b\n\t\tc=d\n",
		"table":                "NAME   TYPE        CLUSTER-IP\nweb    ClusterIP   10.0.0.1\n",
		"table without header": "web    ClusterIP   10.0.0.1   <none>   80/TCP\n",
		"names":                "service/web\nservice/db\n",
		"no resources":         "No resources found in shop namespace.\n",
		"helm dry run":         "NAME: web\nSTATUS: pending-install\nHOOKS:\nMANIFEST:\n---\n" + webManifest + "\nNOTES:\n1. Run this:\n  echo a: b: c\n",
		"helm values":          "service:\n  port: 80\n",
		"fence":                "```yaml\n" + webManifest + "```\n",
		"fenced JSON":          "```json\n{\"kind\": \"List\", \"items\": []}\n```\n",
		"closing fence":        webManifest + "```\n",
		"prose":                "Here is the service\n\n" + webManifest,
		"prompt":               "[root@master ~]# kubectl get svc web -o yaml\n" + webManifest,
	} {
		for _, extension := range []string{".yaml", ".json", ".txt", ""} {
			expectRefusal(t, name+extension, text, 0, "holds no Kubernetes object, or has other text around it: keep only the objects' YAML or JSON, or export with kubectl get")
		}
	}
}

func TestFaultyTOMLUnderAnyNameIsLeftToItsOwnReader(t *testing.T) {
	for _, text := range []string{"", "# only a comment", "ports = [80]\n", "// web\n[services.web]\n", "```toml\n[services.web]\n```\n", "{{ managed }}\n[services.web]\n"} {
		if export.Recognise("web.conf", []byte(text)) {
			t.Errorf("%q is taken for an export", text)
		}
	}
}
