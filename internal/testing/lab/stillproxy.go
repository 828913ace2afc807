package lab

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// UseBinary makes the host run another build of stillproxy from now on.
func (h *Host) UseBinary(path string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.binary = Prebuilt(path)
}

// StillproxyCommand prepares "stillproxy ARGS --config FILE" with the host's settings file.
func (h *Host) StillproxyCommand(args ...string) (*Cmd, error) {
	h.mu.Lock()
	binary := h.binary
	h.mu.Unlock()
	if binary == nil {
		return nil, errors.New("the lab's options name no binary")
	}
	path, err := binary()
	if err != nil {
		return nil, err
	}
	return h.Command(path, slices.Concat(args, []string{"--config", h.Config()})...), nil
}

// Stillproxy runs a command such as "apply" or "status" with the host's settings file.
func (h *Host) Stillproxy(args ...string) Result {
	cmd, err := h.StillproxyCommand(args...)
	if err != nil {
		return Result{Code: -1, Err: err}
	}
	return cmd.Result()
}

// Status is the part of "status --json" that scripts can rely on.
type Status struct {
	Node         string `json:"node"`
	State        string `json:"state"`
	Revision     string `json:"revision"`
	ServiceCount int    `json:"service_count"`
	Problems     []struct {
		File    string `json:"file"`
		Line    int    `json:"line"`
		Message string `json:"message"`
	} `json:"problems"`
}

// Status asks the host's daemon. A state other than "ok" is no error.
func (h *Host) Status() (Status, error) {
	var status Status
	result := h.Stillproxy("status", "--json")
	if err := json.Unmarshal([]byte(result.Stdout), &status); err != nil {
		return status, errors.Join(result.Err, fmt.Errorf("%s: reading the status: %w", h.Name, err))
	}
	return status, nil
}

const raceLog = "race"

// RaceReports returns what the race detector found in the host's commands and daemons.
func (h *Host) RaceReports() (string, error) {
	paths, err := filepath.Glob(h.Path(raceLog + ".*"))
	var reports []byte
	for _, path := range paths {
		report, readErr := os.ReadFile(path)
		reports, err = append(reports, report...), errors.Join(err, readErr)
	}
	return string(reports), err
}
