package fleet

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

// The playbook runs on a host whose /etc and /var are overlays, without its yum tasks.
// This systemctl starts what the real units would, as their user.
const systemctl = `#!/bin/bash
unit=${!#}
set -a; . /etc/sysconfig/stillproxy; set +a
case "$1 $unit" in
"show "*) printf 'LoadState=loaded\nActiveState=inactive\n' ;;
"start "*)
	mkdir "/var/started-$unit" 2>/dev/null || exit 0
	exec </dev/null >>/var/units.log 2>&1
	arguments=$(eval echo "$(sed -n 's|^ExecStart=/usr/bin/stillproxy||p' "$PACKAGING/$unit.service")")
	case $unit in
	stillproxy-publish) ETCDCTL_CACERT=$AUTHORITY; unset ETCDCTL_CERT ETCDCTL_KEY; stillproxy $arguments & ;;
	stillproxy-pull) setpriv --reuid stillproxy-pull --regid stillproxy-pull --clear-groups stillproxy $arguments & ;;
	esac ;;
esac
`

const scenario = `set -e
mount -t tmpfs tmpfs layers
for directory in etc var; do
	mkdir layers/$directory layers/$directory.work
	mount -t overlay overlay -o lowerdir=/$directory,upperdir=$PWD/layers/$directory,workdir=$PWD/layers/$directory.work /$directory
done
mount -t tmpfs tmpfs /run

# What the package does.
install -D -m 600 "$PACKAGING/stillproxy.sysconfig" /etc/sysconfig/stillproxy
install -D "$BINARY" /var/bin/stillproxy
install systemctl /var/bin/
mkdir -p /etc/stillproxy/services.d
sed -n '/^id stillproxy-pull/,/^install -d/p' "$PACKAGING/stillproxy.spec" | sh -e

export PATH=/var/bin:$PATH HOME=$PWD LC_ALL=C.UTF-8
cp "$EXAMPLE"/* .
ansible-playbook -i inventory.ini playbook.yml --list-hosts
printf '[masters]\n127.0.0.1\n[nodes]\n' >here.ini
ansible-playbook -i here.ini playbook.yml --connection local --skip-tags packages \
	-e '{"ansible_become": false, "ansible_pipelining": true, "ansible_remote_tmp": "/var/ansible"}' || { cat /var/units.log; exit 1; }
stillproxy check
# Only nodes may read the file.
if curl --silent --noproxy '*' --cacert certificates/ca.crt https://127.0.0.1:8008/services.toml; then exit 1; fi
`

func TestThePlaybookSetsAHostUp(t *testing.T) {
	t.Parallel()
	labtest.NeedTools(t, "ansible-playbook", "unshare", "mount", "setpriv", "useradd", "curl")
	h := labtest.NewHost(t, lab.NFT)
	f := newFleet(t, h)
	f.write(putService("web", "172.21.1.1"), putSlice("web", "172.20.0.1"))
	labtest.Check(t, os.Mkdir(h.Path("layers"), 0o700), os.WriteFile(h.Path("systemctl"), []byte(systemctl), 0o600))
	// With its own process IDs, all that it starts ends with it.
	cmd := h.Command("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", scenario)
	cmd.Dir = h.Path()
	cmd.Env = append(cmd.Env, "PACKAGING="+labtest.Root("packaging"), "EXAMPLE="+example(""), "BINARY="+labtest.Binary(t),
		"AUTHORITY="+f.file("ca.crt"), "ANSIBLE_GATHERING=explicit")
	r := cmd.Result()
	labtest.Check(t, r.Err)
	if !regexp.MustCompile(`(?m)^ok: 1 service with 1 endpoint`).MatchString(r.Stdout) || !strings.Contains(r.Stdout, "hosts (5)") {
		t.Errorf("got\n%s%s", r.Stdout, r.Stderr)
	}
}
