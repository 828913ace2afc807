package dns

// Warnings says what is wrong with the upstream servers. A text stays the same
// for as long as its cause lasts. s may be nil.
func (s *Server) Warnings() []string {
	if s == nil {
		return nil
	}
	s.upstreams.mu.Lock()
	defer s.upstreams.mu.Unlock()
	if s.upstreams.warned {
		return []string{"names outside the cluster do not resolve, as there is no DNS server to ask but this one: set upstream in [dns]"}
	}
	return nil
}
