package packaging

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

// generate runs the generator on a made-up kernel that has those modules. It returns the
// directory of generated units, and the file that modprobe would load for br_netfilter.
func generate(t *testing.T, release string, modules ...string) (units, loads string) {
	labtest.NeedRoot(t)
	labtest.NeedTools(t, "unshare", "mount", "modprobe", "depmod", "gcc")
	units = t.TempDir()
	const script = `units=$1 release=$2; shift 2
		PATH=$PATH:/usr/sbin:/sbin
		mount -t tmpfs tmpfs /run
		echo "$release" >/run/osrelease
		mount --bind /run/osrelease /proc/sys/kernel/osrelease
		mkdir -p /run/upper/modules/$release/kernel /run/work
		lib=$(realpath /lib)
		mount -t overlay overlay -o lowerdir=$lib,upperdir=/run/upper,workdir=/run/work $lib
		for name; do gcc -c -x c /dev/null -o /lib/modules/$release/kernel/$name.ko; done
		depmod "$release" 2>/dev/null
		./generator.sh "$units" "$units" "$units"
		modprobe --set-version "$release" --show-depends br_netfilter`
	args := append([]string{"--mount", "sh", "-ec", script, "sh", units, release}, modules...)
	return units, filepath.Base(strings.TrimSpace(run(t, "unshare", args...)))
}

func TestBridgeNetfilterIsFoundOnEachKernel(t *testing.T) {
	if _, loads := generate(t, "3.10.0-229.el7.x86_64", "bridge"); loads != "bridge.ko" {
		t.Errorf("7.1 loads %s", loads)
	}
	if _, loads := generate(t, "3.10.0-1160.el7.x86_64", "bridge", "br_netfilter"); loads != "br_netfilter.ko" {
		t.Errorf("7.9 loads %s", loads)
	}
}

// mountOptions are all that make systemd 219 give a unit a mount namespace.
var mountOptions = regexp.MustCompile(
	`(?m)^(Protect(?:System|Home)|Private(?:Tmp|Devices)|(?:ReadOnly|ReadWrite|Inaccessible)Directories|MountFlags)=(.*)`)

// hasMountNamespace goes by the last value of each option, in the unit and its drop-ins.
func hasMountNamespace(t *testing.T, unit, generated string) bool {
	dropIns, _ := filepath.Glob(filepath.Join(generated, unit+".d", "*.conf"))
	on := map[string]bool{}
	for _, file := range append([]string{unit}, dropIns...) {
		for _, option := range mountOptions.FindAllStringSubmatch(read(t, file), -1) {
			on[option[1]] = true
			if option[2] == "" || option[2] == "no" {
				delete(on, option[1])
			}
		}
	}
	return len(on) > 0
}

func TestUnitsHaveAMountNamespaceOnlyAfterCentOS7(t *testing.T) {
	units, _ := filepath.Glob("*.service")
	for release, want := range map[string]bool{
		"3.10.0-229.el7.x86_64": false, "3.10.0-1160.el7.x86_64": false,
		"4.18.0-348.el8.x86_64": true, "5.14.0-362.el9.x86_64": true,
	} {
		generated, _ := generate(t, release, "br_netfilter")
		for _, unit := range units {
			if got := hasMountNamespace(t, unit, generated); got != want {
				t.Errorf("on %s, %s has a mount namespace: %v", release, unit, got)
			}
		}
		if left, _ := os.ReadDir(generated); want && len(left) > 0 {
			t.Errorf("on %s, the generator writes %v", release, left)
		}
	}
}
