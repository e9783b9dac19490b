package collectives_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
	"github.com/weft-gpu/weft/collectives/plan"
	"github.com/weft-gpu/weft/internal/testutil/testdev"
	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

// cancelling is four ranks' values whose sum is lost if a partial sum is rounded to the dtype.
type cancelling struct {
	dtype  cftdev.DType
	values [4]float64
	sum    float64
}

var cancellingSums = []cancelling{
	{cftdev.Float16, [4]float64{60000, 60000, -60000, -60000}, 0},
	{cftdev.BFloat16, [4]float64{256, 1, 1, -256}, 2},
	{cftdev.Float8E4M3, [4]float64{448, 448, -448, -384}, 64},
	{cftdev.Float8E5M2, [4]float64{16, 1, 1, -16}, 2},
}

// repeated returns n elements that go round some values.
func repeated(dtype cftdev.DType, n int, values ...float64) []byte {
	bytes := make([]byte, len(values)*dtype.Size())
	for i, value := range values {
		setElement(bytes, dtype, i, floatFormats[dtype].round(value))
	}
	return slices.Repeat(bytes, n/len(values))
}

// requireRoundedOnce has every order of the values reduced by each kind of call, in buffers of so many bytes.
func (tm *team) requireRoundedOnce(bytes int, sums ...cancelling) {
	tm.t.Helper()
	for _, x := range sums {
		n := bytes / x.dtype.Size()
		dst, src := tm.alloc(false, x.dtype, n), tm.alloc(false, x.dtype, n)
		want := repeated(x.dtype, n, x.sum)
		tm.each(func(rank int, _ *collectives.Comm, s *cftdev.Stream) error {
			return cftdev.Upload(s, src[rank], repeated(x.dtype, n, slices.Concat(x.values[rank:], x.values[:rank])...))
		})
		for name, call := range map[string]func(c *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error{
			"AllReduce": func(c *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
				return c.AllReduce(s, dst, src, collectives.Sum)
			},
			"ScaledSum": func(c *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
				return c.AllReduce(s, dst, src, collectives.ScaledSum(1))
			},
			"Reduce": func(c *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
				return c.Reduce(s, dst, src, collectives.Sum, 0)
			},
			"ReduceScatter": func(c *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
				return c.ReduceScatter(s, dst.Slice(0, n/4), src, collectives.Sum)
			},
			"AllReduceGroup": func(c *collectives.Comm, s *cftdev.Stream, dst, src cftdev.Buffer) error {
				return c.AllReduceGroup(s, []cftdev.Buffer{dst}, []cftdev.Buffer{src}, collectives.Sum)
			},
		} {
			tm.each(func(rank int, c *collectives.Comm, s *cftdev.Stream) error {
				return errors.Join(cftdev.Copy(s, dst[rank], src[rank]), call(c, s, dst[rank], src[rank]))
			})
			tm.wait()
			length := n
			if name == "ReduceScatter" {
				length /= 4
			}
			got := tm.download(0, dst[0].Slice(0, length))
			require.NoError(tm.t, sameBytes(got, want[:len(got)], "the exact sum's"), "%s of %d x %v", name, n, x.dtype)
		}
	}
}

func TestALongSumOfNarrowFloatsIsRoundedOnce(t *testing.T) {
	testdev.Parallel(t)
	newTeam(t, 4).requireRoundedOnce(16<<20, cancellingSums[1])
}

func TestNoTableMakesNarrowFloatsRoundTwice(t *testing.T) {
	for _, algorithm := range []plan.Algorithm{plan.Ring, plan.Tree, plan.Multimem, plan.Hierarchical} {
		t.Run(algorithm.String(), func(t *testing.T) {
			ranges := []tuning.Range{{Choice: choice(algorithm, tuning.Bulk, 2, 0)}}
			table := tableFor(t, ranges...)
			for _, c := range tuning.Cases() {
				if c.Collective != plan.AllReduce && c.Collective.Reduces() && plan.Serves(algorithm, c.Collective) {
					table.Entries = append(table.Entries, tuning.Entry{Case: c, Ranges: ranges})
				}
			}
			tm := newTeam(t, 4, twoCTAs, collectives.WithTuningTable(table))
			require.Equal(t, algorithm, tm.choiceOf(cftdev.Float32, 100, collectives.Sum).Algorithm)
			tm.requireRoundedOnce(1024, cancellingSums...)
		})
	}
}

func TestNarrowFloatsAreRoundedOnceAcrossDomains(t *testing.T) {
	testdev.Parallel(t)
	for _, hosts := range [][]int{{0, 0, 1, 1}, {0, 1, 1, 1}} {
		t.Run(fmt.Sprint(hosts), func(t *testing.T) {
			tm, _ := newDomains(t, hosts...)
			tm.requireRoundedOnce(40_000, cancellingSums...) // It takes several rounds.
		})
	}
}

func TestNoProfileChoosesToRoundNarrowFloatsTwice(t *testing.T) {
	testdev.Parallel(t)
	for _, profile := range costmodel.Profiles() {
		for _, ranks := range []int{3, 16} {
			for _, c := range slices.DeleteFunc(plan.Collectives(), func(c plan.Collective) bool { return !c.Reduces() }) {
				for i, op := range []collectives.Op{collectives.Sum, collectives.Sum, collectives.Avg, collectives.Prod, collectives.ScaledSum(2)} {
					s := collectives.Scenario{Collective: c, Ranks: ranks, DType: cancellingSums[i%4].dtype, Op: op, Symmetric: i%2 == 1}
					forecast := made(collectives.Predict(s, collectives.WithProfile(profile.Name)))(t)
					for bytes := int64(1 << 10); bytes < 1<<34; bytes *= 4 {
						// Hopper's switch adds 16-bit floats in float32. CFT's pullRed does not.
						pick := forecast.Untuned(bytes)
						wide := pick.Algorithm == plan.Multimem && op == collectives.Sum && s.DType.Size() == 2 && profile.SwitchRate > 0 && !profile.Counts
						require.True(t, pick.RoundsOnce() || wide, "%s, %v, %d bytes", profile.Name, s, bytes)
					}
				}
			}
		}
	}
}

// Alone, a rank's result is its products, so their bits can be checked.
func TestScaledSumRoundsEachProductToTheDType(t *testing.T) {
	const count = 1024
	b := newBench(newTeam(t, 1), 8*count)
	for _, dtype := range dtypes {
		factors := []float64{0, 1, 3, 127}
		switch {
		case dtype.IsFloat():
			factors = append(factors, -1.0/3, 1e-3, 1e-40, math.MaxFloat32)
		case dtype == cftdev.Uint64:
			factors = append(factors, 1<<63+1<<20)
		case dtype != cftdev.Uint8 && dtype != cftdev.Uint32:
			factors = append(factors, -1, -128)
		}
		// Every bit pattern of the 8-bit types, and any of the others.
		input := make([]byte, count*dtype.Size())
		for i := range count {
			setElement(input, dtype, i, b.random.Uint64()<<8|uint64(i%256))
		}
		src, dst := b.alloc(false, dtype, count)[0], b.alloc(false, dtype, count)[0]
		require.NoError(t, cftdev.Upload(b.streams[0], src, input))
		for i, factor := range factors {
			op, protocol := collectives.ScaledSum(factor), protocols[i%len(protocols)]
			require.NoError(t, b.comms[0].AllReduce(b.streams[0], dst, src, op, collectives.WithProtocol(protocol)))
			b.wait()
			require.NoError(t, sameBytes(b.download(0, dst), prescaled(dtype, factor, input), "the reference's"), "%v, %v, %v", dtype, op, protocol)
		}
	}
}
