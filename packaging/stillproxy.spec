# build-rpm.sh prepares the sources, and defines still_version and still_release.
#
# One package serves CentOS 7 to Stream 10 and builds on any system with rpmbuild. So paths and
# scriptlets are spelt out, as the systemd macros differ or are missing, and the format is rpm 4.11's.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8
%global _rpmformat 4
%global _build_id_links none
%global debug_package %{nil}
%global __os_install_post %{nil}

Name:       stillproxy
Version:    %{still_version}
Release:    %{still_release}
Summary:    Kubernetes-style service addresses from files
Group:      System Environment/Daemons
# The tag is required. No licence has been chosen for stillproxy itself.
License:    LicenseRef-Unspecified
AutoReqProv: no
# nftables mode needs no iptables. CentOS 7 always has it: its rpm ignores this tag, and its rpmbuild rejects it.
%if 0%{?rhel} != 7
Recommends: iptables
%endif
Requires:   systemd
Requires(post):   systemd, coreutils, /usr/sbin/useradd
Requires(preun):  systemd
Requires(postun): systemd, coreutils

%description
Gives a Linux host Kubernetes-style service addresses, through iptables or
nftables and a route to the container bridge. Services come from TOML files or
from exports of etcd or Kubernetes; no connection to an API server is needed.
The kernel forwards every packet, so traffic goes on while the daemon is down.

%prep

%build

%install
cd %{_sourcedir}
put() { install -D -p -m "$1" "$2" "%{buildroot}$3"; }
put 755 stillproxy                /usr/bin/stillproxy
put 755 stillproxy-export         /usr/libexec/stillproxy/stillproxy-export
put 644 stillproxy.toml           /etc/stillproxy/stillproxy.toml
put 600 stillproxy.sysconfig      /etc/sysconfig/stillproxy
put 644 stillproxy.service        /usr/lib/systemd/system/stillproxy.service
put 644 stillproxy-export.service /usr/lib/systemd/system/stillproxy-export.service
put 644 stillproxy-export.timer   /usr/lib/systemd/system/stillproxy-export.timer
put 644 stillproxy-publish.service /usr/lib/systemd/system/stillproxy-publish.service
put 644 stillproxy-pull.service   /usr/lib/systemd/system/stillproxy-pull.service
put 755 generator.sh              /usr/lib/systemd/system-generators/stillproxy-generator
put 644 modules-load.conf         /usr/lib/modules-load.d/stillproxy.conf
put 644 modprobe.conf             /usr/lib/modprobe.d/stillproxy.conf
put 644 firewalld-service.xml     /usr/lib/firewalld/services/stillproxy.xml
put 644 firewalld-publish.xml     /usr/lib/firewalld/services/stillproxy-publish.xml
put 644 alerts.yml                /usr/share/stillproxy/alerts.yml
put 644 dashboard.json            /usr/share/stillproxy/dashboard.json
put 644 completion.bash           /usr/share/bash-completion/completions/stillproxy
for page in man/*.gz; do
	name=${page#man/}
	section=${name%%.gz}
	put 644 "$page" "/usr/share/man/man${section##*.}/$name"
done
(cd doc && find . -type f) | while read -r file; do
	put 644 "doc/$file" "/usr/share/doc/stillproxy/$file"
done
(cd licenses && find . -type f) | while read -r file; do
	put 644 "licenses/$file" "/usr/share/licenses/stillproxy/$file"
done
install -d %{buildroot}/etc/stillproxy/services.d %{buildroot}/var/lib/stillproxy %{buildroot}/var/www/stillproxy

%post
# The directory is made here, as from 4.19 rpm wants a package for each user that owns a file.
id stillproxy-pull >/dev/null 2>&1 || /usr/sbin/useradd --system --user-group --no-create-home \
	--home-dir /var/lib/stillproxy-pull --shell /sbin/nologin --comment "stillproxy pull" stillproxy-pull
install -d -m 750 -o stillproxy-pull -g stillproxy-pull /var/lib/stillproxy-pull || :
# rpm labels the directory for SELinux, but not the files that an earlier publisher has left in it.
restorecon -R /var/www/stillproxy 2>/dev/null || :
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || :
fi

%preun
# An upgrade leaves the rules. In an image that is being built, they are some other system's.
if [ "$1" -eq 0 ]; then
	systemctl --no-reload --quiet disable stillproxy-export.timer stillproxy-publish.service stillproxy-pull.service stillproxy.service || :
	if [ -d /run/systemd/system ]; then
		systemctl stop stillproxy-export.timer stillproxy-export.service stillproxy-publish.service stillproxy-pull.service stillproxy.service || :
		# From 4.20, rpm may run this script in a network namespace of its own.
		nsenter --target 1 --net /usr/bin/stillproxy cleanup || echo "stillproxy's rules could not be removed; they last until the next boot." >&2
	fi
fi

%postun
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || :
	if [ "$1" -ge 1 ]; then
		systemctl try-restart stillproxy.service stillproxy-publish.service stillproxy-pull.service || :
	fi
fi
# A later install must not bring back the services that this one remembered.
if [ "$1" -eq 0 ]; then
	rm -rf /var/lib/stillproxy /var/lib/stillproxy-publish /var/lib/stillproxy-pull /run/stillproxy
fi

%files
%defattr(-,root,root,755)
/usr/bin/stillproxy
/usr/libexec/stillproxy
%dir /etc/stillproxy
%dir /etc/stillproxy/services.d
%config(noreplace) /etc/stillproxy/stillproxy.toml
%config(noreplace) /etc/sysconfig/stillproxy
/usr/lib/systemd/system/stillproxy.service
/usr/lib/systemd/system/stillproxy-export.service
/usr/lib/systemd/system/stillproxy-export.timer
/usr/lib/systemd/system/stillproxy-publish.service
/usr/lib/systemd/system/stillproxy-pull.service
/usr/lib/systemd/system-generators/stillproxy-generator
/usr/lib/modules-load.d/stillproxy.conf
/usr/lib/modprobe.d/stillproxy.conf
/usr/lib/firewalld/services/stillproxy.xml
/usr/lib/firewalld/services/stillproxy-publish.xml
/usr/share/stillproxy
/usr/share/bash-completion/completions/stillproxy
%dir %attr(700,root,root) /var/lib/stillproxy
%dir /var/www/stillproxy
%doc /usr/share/man/man5/*
%doc /usr/share/man/man8/*
%doc /usr/share/doc/stillproxy
%license /usr/share/licenses/stillproxy
