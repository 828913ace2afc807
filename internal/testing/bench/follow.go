package main

import (
	"fmt"
	"path/filepath"
	"time"
)

// followEtcd measures a whole fleet's way: etcd, the publisher, its server, the puller and the daemon.
// Every proxy would take in each change of the one cluster, so they run one after another.
func (r *round) followEtcd() error {
	master, listen := r.cluster.host, fmt.Sprintf("%s:8008", onLAN(1).Addr())
	publisher := master.Command(r.binary, "export", "--publish", "--to", master.Path("services.toml"), "--listen", listen, "--allow-http")
	publisher.Env = append(publisher.Env, "ETCDCTL_ENDPOINTS=http://127.0.0.1:2379")
	if err := publisher.Start(); err != nil {
		return err
	}
	defer func() {
		_ = publisher.Process.Kill()
		_ = publisher.Wait()
	}()
	for _, col := range append([]column{kubeProxy}, ourColumns...) {
		if err := r.follow(col, "http://"+listen+"/services.toml"); err != nil {
			return err
		}
	}
	return nil
}

func (r *round) follow(col column, url string) error {
	// A workload with no services gives the node no files.
	c, err := newContender(r.network, col, workload{}, r.cluster, "")
	if err != nil {
		return err
	}
	defer c.close()
	c.workload = r.workload
	if col != kubeProxy {
		err = c.Command(r.binary, "pull", url, "--to", filepath.Join(c.SourceDir(), "services.toml"), "--allow-http").Start()
	}
	if err == nil {
		_, err = c.timeStart()
	}
	if err != nil {
		return err
	}
	return r.inTurn(changeEtcd, r.runs, []*contender{c}, func(c *contender, service int) (time.Duration, error) {
		began := time.Now()
		if err := r.cluster.move(r.workload, []int{service}); err != nil {
			return 0, err
		}
		err := c.awaitMoved([]int{service})
		return time.Since(began), err
	})
}
