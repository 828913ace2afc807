Name:      base
Version:   1
Release:   1
Summary:   Tells rpm of the guest's Debian packages, but not of iptables
License:   LicenseRef-Unspecified
BuildArch: noarch
Provides:  systemd coreutils /bin/sh /usr/sbin/useradd

%description

%files
