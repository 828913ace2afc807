package dataplane

import (
	"stillproxy/route"
	"stillproxy/services"
)

// All of this goes when the syncer calls Host.Conditions.

type cutOff struct{}

func (cutOff) follow(host *Host, catalog *services.Catalog) (problems []string) {
	for _, c := range host.cutOff(catalog) {
		problems = append(problems, c.Message)
	}
	host.Warnings = nil
	for _, c := range host.warnings {
		if c.Code == flannelFile || c.Code == primaryAddress {
			host.Warnings = append(host.Warnings, c.Message)
		}
	}
	return problems
}

func (in Input) missingRanges() (warnings []string) {
	for _, c := range (&Host{Net: &route.Host{}}).Conditions(in) {
		warnings = append(warnings, c.Message)
	}
	return warnings
}
