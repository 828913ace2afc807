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
    # Nodes must reach this port: under firewalld, add the service stillproxy-publish.
    server:
      STILLPROXY_PUBLISH_LISTEN: ":8008"
      STILLPROXY_PUBLISH_CERT: /etc/stillproxy/publish/master.crt
      STILLPROXY_PUBLISH_KEY: /etc/stillproxy/publish/master.key
      STILLPROXY_PUBLISH_CLIENT_CACERT: /etc/stillproxy/publish/ca.crt
  tasks:
    - name: Copy the masters' certificate
      ansible.builtin.copy: { src: "certificates/{{ item }}", dest: /etc/stillproxy/publish/, mode: "0600" }
      loop: [ca.crt, master.crt, master.key]
      register: certificate
    - name: See whether nginx serves the file, as it then has the port
      ansible.builtin.stat: { path: /etc/nginx/conf.d/stillproxy.conf }
      register: nginx
    - name: Give nginx the new certificate
      ansible.builtin.systemd: { name: nginx, state: reloaded }
      when: nginx.stat.exists and certificate.changed
    - name: Say where etcd is, and where to listen
      ansible.builtin.lineinfile:
        path: /etc/sysconfig/stillproxy
        regexp: "^{{ item.key }}="
        line: "{{ item.key }}={{ item.value }}"
      loop: "{{ etcd | combine({} if nginx.stat.exists else server) | dict2items }}"
      notify: Restart the publisher
    - name: Start publishing
      ansible.builtin.systemd: { name: stillproxy-publish, enabled: true, state: started }
  handlers:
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
