package packets

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"stillproxy/internal/testing/lab/labtest"
)

func TestChainsHaveTheirKnownNames(t *testing.T) {
	chain := func(port string) string {
		sum := sha256.Sum256([]byte(port))
		return ":STILL-SVC-" + base32.StdEncoding.EncodeToString(sum[:])[:16] + " "
	}
	eachIPTablesCluster(t, func(t *testing.T, c cluster) {
		c.write(c.NodeA, web("$b1")+`
			[services.nc-service]
			cluster_ip = [$2]
			ports = [5000]
			endpoints = [$b1]

			[services."shop/unnamed"]
			cluster_ip = [$3]
			ports = [8080, 8443, "8053/udp"]
			endpoints = [$b1]

			[services."shop/idle"]
			cluster_ip = [$4]
			ports = [80]`)
		labtest.Stillproxy(t, c.NodeA, "apply")
		for _, save := range []string{"iptables-save", "ip6tables-save"} {
			c.expectText(save, c.shell(c.NodeA, save),
				":STILL-SERVICES ", ":STILL-NODEPORTS ", ":STILL-SVC-362XK5X6TGXLXGID ",
				chain("default/web:tcp"+"tcp"), chain("default/web:udp"+"udp"),
				chain("shop/unnamed:8080"+"tcp"), chain("shop/unnamed:8443"+"tcp"), chain("shop/unnamed:"+"udp"),
				"default/web", "default/nc-service", "shop/unnamed", "shop/idle")
		}
	})
}

func TestLookUpGrowsWithTheLogarithmOfTheServiceCount(t *testing.T) {
	eachIPTablesCluster(t, func(t *testing.T, c cluster) {
		const few, many = 32, 32 * 32
		walks := map[int][]int{}
		for _, count := range []int{few, many} {
			var services strings.Builder
			for i := range count {
				fmt.Fprintf(&services, `
					[services.s%[1]d]
					cluster_ip = ["172.21.%[2]d.%[3]d", "fd00:21::1%03[1]x"]
					external_ips = ["198.18.%[2]d.%[3]d", "2001:db8::1%03[1]x"]
					ports = [{ port = 80, target_port = 8080, node_port = %[4]d }]
					endpoints = [$b%[5]d]`, i, 1+i/256, i%256, 30000+i, 1+i%2)
			}
			c.write(c.NodeA, services.String())
			labtest.Stillproxy(t, c.NodeA, "apply")
			for _, save := range []string{"iptables-save", "ip6tables-save"} {
				walks[count] = append(walks[count], longestWalk(c.shell(c.NodeA, save+" -t nat"), "STILL-SERVICES"))
			}
		}
		// Squaring the count doubles a logarithm, and would make a list 32 times as long.
		for family, walk := range walks[many] {
			if short := walks[few][family]; short == 0 || walk > 3*short {
				t.Errorf("the longest look-up takes %d rules among %d services, and %d among %d", short, few, walk, many)
			}
		}
		for _, i := range []int{0, 255, 256, 777, many - 1} {
			backend := fmt.Sprint("b", 1+i%2)
			c.expect(
				path{c.A1, fmt.Sprintf("172.21.%d.%d:80", 1+i/256, i%256), backend},
				path{c.A1, fmt.Sprintf("198.18.%d.%d:80", 1+i/256, i%256), backend},
				path{c.A1, fmt.Sprintf("[fd00:21::1%03x]:80", i), backend},
				path{c.A1, fmt.Sprintf("[2001:db8::1%03x]:80", i), backend},
				path{c.Outside, fmt.Sprintf("$node-a:%d", 30000+i), backend},
			)
		}
	})
}

var savedRule = regexp.MustCompile(`(?m)^-A (\S+) .*?(?:-[jg] (\S+).*)?$`)

// longestWalk returns the most rules that a packet can pass on its way down from a chain.
func longestWalk(saved, entry string) int {
	targets := map[string][]string{}
	for _, rule := range savedRule.FindAllStringSubmatch(saved, -1) {
		targets[rule[1]] = append(targets[rule[1]], rule[2])
	}
	var walk func(chain string) int
	walk = func(chain string) (longest int) {
		for i, target := range targets[chain] {
			longest = max(longest, i+1+walk(target))
		}
		return longest
	}
	return walk(entry)
}
