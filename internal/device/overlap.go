package device

// overlap is when a stream's kernels get a programmatic dependent launch. One gains if the kernel before it lets it
// start early, and otherwise loses: 0.2 us after an empty kernel on an H200.
type overlap uint32

const (
	// overlapKnown is for kernels that follow one with Launch.Overlap, where no other code can have come between.
	overlapKnown overlap = iota
	overlapAlways
	overlapNever
)

// SetOverlap says whether the stream's later kernels overlap the one before them, where they can.
func (s *Stream) SetOverlap(on bool) error {
	if err := s.Check(s.Device()); err != nil {
		return err
	}
	setting := overlapNever
	if on {
		setting = overlapAlways
	}
	s.queue.overlap.Store(uint32(setting))
	return nil
}

func (q *queue) overlapsAlways() bool { return overlap(q.overlap.Load()) == overlapAlways }

// overlaps decides for the stream's next launch. It needs q.mu.
func (q *queue) overlaps(l *Launch) bool {
	known := overlap(q.overlap.Load()) == overlapKnown && q.admitsNext && !q.exposed.Load()
	q.admitsNext = l.Overlap
	return l.Overlap && (known || q.overlapsAlways())
}
