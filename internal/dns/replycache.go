package dns

const (
	idSize = 2
	// maxCacheSize holds the A and AAAA answers of some 10,000 services.
	maxCacheSize = 6 << 20
	entryCost    = 64
)

// replyCache holds packed replies by the bytes of their query, ID aside, so
// that a repeated query is not even parsed. It belongs to one goroutine, and
// holds nothing from upstream.
type replyCache struct {
	zone    *zone
	replies map[string][]byte
	size    int
}

// follow empties the cache if it was filled from another zone.
func (c *replyCache) follow(z *zone) {
	if c.zone != z {
		*c = replyCache{zone: z}
	}
}

func (c *replyCache) get(query []byte) []byte { return c.replies[string(query[idSize:])] }

func (c *replyCache) put(query, reply []byte) {
	if c.replies == nil || c.size > maxCacheSize {
		c.replies, c.size = map[string][]byte{}, 0
	}
	c.replies[string(query[idSize:])] = reply
	c.size += len(query) + cap(reply) + entryCost
}
