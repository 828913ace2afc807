package reloads

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"stillproxy/internal/testing/lab"
	"stillproxy/internal/testing/lab/labtest"
)

func TestEveryWayOfSavingIsNoticed(t *testing.T) {
	// Each script makes the file "next" the content of web.toml, and starts from what the last one left.
	ways := []struct{ name, script string }{
		{"in place", "cat next >services.d/web.toml"},
		{"rename over", "mv next services.d/web.toml"},
		{"sed -i", `sed -i "s/^endpoints.*/$(grep ^endpoints next)/" services.d/web.toml`},
		{"rsync", "cp next services.d/.web.toml.Xq3k9Z; touch -r services.d/web.toml services.d/.web.toml.Xq3k9Z; mv services.d/.web.toml.Xq3k9Z services.d/web.toml"},
		{"a link in place of the file", "mkdir store; mv next store/1; ln -sfn ../store/1 services.d/web.toml"},
		{"the link's target in place", "cat next >store/1"},
		{"the link's target renamed over", "mv next store/1"},
		{"the link swapped", "mv next store/2; ln -s ../store/2 link; mv link services.d/web.toml"},
		{"a link in place of the directory", "cp -r services.d v1; mv next v1/web.toml; mv services.d v0; ln -s v1 services.d"},
		{"the directory's link swapped", "cp -r v1 v2; mv next v2/web.toml; ln -s v2 link; mv -T link services.d"},
		{"in place behind the link", "cat next >v2/web.toml"},
	}
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.write("services.d/other.toml", n.service(2, "b1"))
		n.start()
		defer n.steady(1)()
		for i, way := range ways {
			t.Log(way.name)
			pod := []string{"b2", "b1"}[i%2]
			n.write("next", n.service(1, pod))
			n.shell(way.script)
			n.reaches(1, pod)
			n.reaches(2, "b1")
		}
		n.reports()
	})
}

// A write through a hard link makes no event in the watched directory, like one on an NFS server.
func TestChangeWithoutAnEventIsFoundByPolling(t *testing.T) {
	eachNode(t, func(_ *testing.T, n *node) {
		n.set(`sync_period = "1s"`)
		n.write(webFile, n.service(1, "b1"))
		n.write("next", n.service(1, "b2"))
		n.shell("mkdir server; ln services.d/web.toml server/file; touch -r server/file next")
		n.start()
		defer n.steady(1)()
		n.shell("cat next >server/file; touch -r next server/file")
		n.reaches(1, "b2")
	})
}

func TestWithoutWatchOnlyAReloadReads(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.set("watch = false\nsync_period = \"1s\"")
		n.write(webFile, n.service(1, "b1"))
		n.start()
		defer n.steady(1)()
		n.write(webFile, n.service(1, "b2"))
		// A repair shows that the period has come round since the save.
		for range 2 {
			n.shell("ip route del 172.21.0.0/16")
			labtest.Eventually(t, func() error {
				if n.shell("ip route show 172.21.0.0/16") == "" {
					return errors.New("the route is not back")
				}
				return nil
			})
		}
		n.stillReaches(1, "b1")
		labtest.Stillproxy(t, n.Host, "reload")
		n.stillReaches(1, "b2")
		n.write(webFile, n.service(1, "b1"))
		n.check(n.daemon.Signal(syscall.SIGHUP))
		n.reaches(1, "b1")
	})
}

func TestFileOpenForWritingIsNotRead(t *testing.T) {
	eachNode(t, func(_ *testing.T, n *node) {
		n.write(webFile, n.services(1, 2, "b1"))
		n.start()
		defer n.steady(1, 2)()
		f, err := os.Create(n.Path(webFile))
		n.check(err)
		_, err = f.WriteString(n.service(1, "b2"))
		n.check(err)
		n.reports("web.toml:0: another program is still writing it")
		n.stillReaches(1, "b1")
		_, err = f.WriteString(n.service(2, "b2"))
		n.check(err, f.Close())
		n.reaches(2, "b2")
		n.reports()
	})
}

func TestBurstIsFoldedAndStarvesNothing(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.service(1, "b1"))
		n.start()
		defer n.steady(1)()
		writes := n.recordWrites()
		const saves = 200
		for i := 2; i < 2+saves; i++ {
			n.write(fmt.Sprintf("services.d/%d.toml", i), n.service(i, "b1"))
		}
		n.reaches(1+saves, "b1")
		if count := len(writes()); count > saves/4 {
			t.Errorf("%d saves gave %d writes to the kernel", saves, count)
		}

		limit := time.Now().Add(lab.Patience)
		for i := 0; n.lab.A1.Ask(flow(1)).Backend != "b2"; i++ {
			n.replace("services.d/2.toml", n.named(fmt.Sprint("v", i), 2, "b1"))
			if i == 20 {
				n.replace(webFile, n.service(1, "b2"))
			}
			if time.Sleep(time.Millisecond); time.Now().After(limit) {
				t.Fatal("the stream of saves starves a change")
			}
		}
	})
}

func TestOnlyWhatChangedIsWritten(t *testing.T) {
	eachNode(t, func(t *testing.T, n *node) {
		n.write(webFile, n.services(1, 20, "b1"))
		n.write("services.d/other.toml", n.services(21, 40, "b2"))
		n.start()
		defer n.steady(1)()
		defer n.untouched(2, 21)()
		writes := n.recordWrites()

		n.replace(webFile, n.service(1, "b2")+n.services(2, 20, "b1"))
		n.reaches(1, "b2")
		revision := n.reports().Revision
		labtest.Stillproxy(t, n.Host, "reload")
		written := strings.Join(writes(), "")
		if n.Backend == lab.Native {
			if strings.Count(written, " synced ") != 1 || !strings.Contains(written, "chains_written=0 elements_written=2 ") {
				t.Errorf("for one service of two ports it logged:\n%s", written)
			}
		} else if chains := strings.Count(written, "\n:STILL-"); chains != 2 {
			t.Errorf("%d chains were written for one service of two ports:\n%s", chains, written)
		}

		// Another order, other line ends, a remark and another file name mean the same.
		n.replace(webFile, "\ufeff# café\r\n"+strings.ReplaceAll(n.services(2, 20, "b1")+n.service(1, "b2"), "\n", "\r\n"))
		n.shell("mv services.d/other.toml services.d/OTHER.TOML; touch stillproxy.toml")
		labtest.Stillproxy(t, n.Host, "reload")
		if got := writes(); len(got) > 0 || n.reports().Revision != revision {
			t.Errorf("a change with no meaning wrote %q", got)
		}
	})
}

func TestMoveBetweenFilesHasNoGap(t *testing.T) {
	eachNode(t, func(_ *testing.T, n *node) {
		n.write("services.d/a.toml", n.service(1, "b1"))
		n.start()
		defer n.steady(1)()

		n.replace("services.d/b.toml", n.service(1, "b2"))
		n.reports("also defined at")
		n.remove("services.d/a.toml")
		n.reaches(1, "b2")
		n.reports()
	})
}

func TestServiceThatIsInNoFileForAMomentHasNoGap(t *testing.T) {
	const moved, swap = "services.d/moved.toml", "services.d/.web.toml.swp"
	eachNode(t, func(t *testing.T, n *node) {
		n.start()
		tries := 0
		// Each way leaves the service in no file, and later puts the file "next" in place.
		for _, way := range []struct {
			name          string
			leave, arrive func()
		}{
			{
				"the directory made again",
				func() { n.remove("services.d"); n.check(os.Mkdir(n.SourceDir(), 0o755)) },
				func() { n.rename("next", webFile) },
			},
			{
				"vim",
				func() {
					n.write(swap, "")
					n.write("services.d/4913", "")
					n.remove("services.d/4913")
					n.rename(webFile, webFile+"~")
				},
				func() { n.write(webFile, n.service(1, "b2")); n.remove(webFile + "~"); n.remove(swap) },
			},
			{"moved from a deleted file", func() { n.remove(webFile) }, func() { n.rename("next", moved) }},
			{"moved from an edited file", func() { n.replace(webFile, "# moved\n") }, func() { n.rename("next", moved) }},
		} {
			t.Log(way.name)
			stop := n.promptly(func() {
				n.remove(moved)
				n.replace(webFile, n.service(1, "b1"))
				n.write("next", n.service(1, "b2"))
			}, func() {
				way.leave()
				// The scan that finds this new file also finds the gap.
				tries++
				witness := fmt.Sprintf("services.d/witness-%d.toml", tries)
				n.replace(witness, typo)
				n.check(n.daemon.WaitLog(witness))
				way.arrive()
				n.remove(witness)
			}, 1)
			n.reaches(1, "b2")
			n.reports()
			stop()
		}
	})
}
