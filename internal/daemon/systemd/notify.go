// Package systemd tells systemd how the daemon is doing, and writes its log.
// Without systemd the notices go nowhere and the log goes to standard error.
package systemd

import (
	"fmt"
	"time"

	"stillproxy/internal/conditions"

	"github.com/coreos/go-systemd/v22/daemon"
)

// Ready says that the rules are in, after the start or a reload.
func Ready(status string) { notify(daemon.SdNotifyReady + "\n" + statusLine(status)) }

// Reloading says that a reload has begun. Ready must follow, whatever its result.
func Reloading() { notify(daemon.SdNotifyReloading) }

// Stopping says that the daemon is about to exit.
func Stopping() { notify(daemon.SdNotifyStopping) }

// Status sets the line that "systemctl status" shows.
func Status(status string) { notify(statusLine(status)) }

// WatchdogInterval returns how long systemd waits for FeedWatchdog before it
// kills the daemon, so feed it several times as often. It is zero when off.
func WatchdogInterval() time.Duration {
	interval, _ := daemon.SdWatchdogEnabled(false) // zero with any error
	return interval
}

// FeedWatchdog says that the daemon is not stuck.
func FeedWatchdog() { notify(daemon.SdNotifyWatchdog) }

// statusLine keeps the text short, since systemd drops a whole notice of more
// than 4 KiB, and READY=1 with it.
func statusLine(status string) string {
	return fmt.Sprintf("STATUS=%.500s", conditions.OneLine(status))
}

// notify has no use for an error: systemd's own time limits deal with a lost notice.
func notify(state string) { _, _ = daemon.SdNotify(false, state) }
