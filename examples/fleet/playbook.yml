# Sets a fleet up, or upgrades it. See docs/sources.md.
#
#   ./make-certificates.sh 10.62.66.11 10.62.66.12
#   ansible-playbook -i inventory.ini playbook.yml -e rpm=stillproxy-VERSION.x86_64.rpm

# Nodes come first: they must understand all that a master publishes.
- name: Install stillproxy
  hosts: nodes:!masters
  become: true
  tasks: &install
    - name: Copy the package
      ansible.builtin.copy: { src: "{{ rpm }}", dest: /root/stillproxy.rpm, mode: "0600" }
      tags: packages
    - name: Install the package
      ansible.builtin.yum: { name: /root/stillproxy.rpm, disable_gpg_check: true }
      tags: packages

- name: Install stillproxy on the masters
  hosts: masters
  become: true
  tasks: *install

- name: Publish
  hosts: masters
  become: true
  vars:
    # kubeadm's paths.
    etcd:
      ETCDCTL_ENDPOINTS: https://127.0.0.1:2379
      ETCDCTL_CACERT: /etc/kubernetes/pki/etcd/ca.crt
      ETCDCTL_CERT: /etc/kubernetes/pki/etcd/healthcheck-client.crt
      ETCDCTL_KEY: /etc/kubernetes/pki/etcd/healthcheck-client.key
  tasks:
    - name: Install nginx and etcdctl
      ansible.builtin.yum:
        name: "{{ master_packages | default(['nginx', 'etcd']) }}"
      tags: packages
    - name: Copy the masters' certificate
      ansible.builtin.copy: { src: "certificates/{{ item }}", dest: /etc/stillproxy/publish/, mode: "0600" }
      loop: [ca.crt, master.crt, master.key]
      notify: Reload nginx
    - name: Configure nginx
      ansible.builtin.copy: { src: nginx.conf, dest: /etc/nginx/conf.d/stillproxy.conf, mode: "0644" }
      notify: Reload nginx
    - name: Say where etcd is
      ansible.builtin.lineinfile:
        path: /etc/sysconfig/stillproxy
        regexp: "^{{ item.key }}="
        line: "{{ item.key }}={{ item.value }}"
      loop: "{{ etcd | dict2items }}"
      notify: Restart the publisher
    - name: Start publishing
      ansible.builtin.systemd: { name: "{{ item }}", enabled: true, state: started }
      loop: [stillproxy-publish, nginx]
  handlers:
    - name: Reload nginx
      ansible.builtin.systemd: { name: nginx, state: reloaded }
    - name: Restart the publisher
      ansible.builtin.systemd: { name: stillproxy-publish, state: restarted }

- name: Pull
  hosts: nodes:masters
  become: true
  vars:
    pull:
      STILLPROXY_PULL_URLS: "{{ groups.masters | map('regex_replace', '^(.+)$', 'https://\\1:8008/services.toml') | join(' ') }}"
      STILLPROXY_PULL_OPTIONS: --cacert /etc/stillproxy/pull/ca.crt --cert /etc/stillproxy/pull/node.crt --key /etc/stillproxy/pull/node.key
  tasks:
    - name: Copy the nodes' certificate
      ansible.builtin.copy: { src: "certificates/{{ item }}", dest: /etc/stillproxy/pull/, group: stillproxy-pull, mode: "0640", directory_mode: "0750" }
      loop: [ca.crt, node.crt, node.key]
      notify: Restart the puller
    - name: Say where the masters are
      ansible.builtin.lineinfile:
        path: /etc/sysconfig/stillproxy
        regexp: "^{{ item.key }}="
        line: '{{ item.key }}="{{ item.value }}"'
      loop: "{{ pull | dict2items }}"
      notify: Restart the puller
    - name: Start pulling
      ansible.builtin.systemd: { name: stillproxy-pull, enabled: true, state: started }
  handlers:
    - name: Restart the puller
      ansible.builtin.systemd: { name: stillproxy-pull, state: restarted }
  post_tasks:
    - name: Wait for the first file
      ansible.builtin.wait_for: { path: /var/lib/stillproxy-pull/services.toml, timeout: 60 }
    - name: Have the daemon read it
      ansible.builtin.copy: { src: settings.toml, dest: /etc/stillproxy/stillproxy.toml, mode: "0644" }
    - name: Start the daemon
      ansible.builtin.systemd: { name: stillproxy, enabled: true, state: started }
