# Installs stillproxy from one of your repositories, and writes its files from your own templates.
# "validate" keeps a bad file from being written, and a failed reload stops the play at the first node.
# With watch = false, a node takes all its files at once, on the reload.
# Afterwards, "stillproxy nodes --wait 60s" confirms that all nodes serve one revision.
- hosts: nodes
  become: true
  serial: [1, "25%"]
  tasks:
    - name: Install stillproxy
      ansible.builtin.package:
        name: stillproxy

    - name: Write the settings and the services
      ansible.builtin.template:
        src: "{{ item }}.j2"
        dest: "/etc/stillproxy/{{ item }}"
        mode: "0644"
        validate: "stillproxy check --as /etc/stillproxy/{{ item }} %s"
      loop:
        - stillproxy.toml
        - services.d/web.toml
      notify: Reload stillproxy

    - name: Run stillproxy
      ansible.builtin.service:
        name: stillproxy
        state: started
        enabled: true

  handlers:
    - name: Reload stillproxy
      ansible.builtin.service:
        name: stillproxy
        state: reloaded
