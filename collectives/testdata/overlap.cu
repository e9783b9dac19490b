// A model's kernel that lets the next one start long before it has written anything.
#include "weft/cft.cuh"
using namespace weft;

struct Step {
  Span<const float> last;
  Span<float> next;
  u32 delay;
};

// Each element of next becomes half of last's, plus one.
WEFT_KERNEL(step, Step, 32, 1) {
  Grid::admitNext();
  for (u32 i = 0; i < args.delay; ++i) args.last.local().poll();
  for (u64 i = Cta::index() * Cta::size() + Cta::rank(); i < args.next.size();
       i += Cta::count() * Cta::size())
    args.next.store(i, args.last.load(i) / 2 + 1);
}
