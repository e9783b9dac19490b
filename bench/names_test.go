package bench

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/cftdev"
	"github.com/weft-gpu/weft/collectives"
)

func TestNames(t *testing.T) {
	for name, want := range map[string]cftdev.DType{"Half": cftdev.Float16, "FLOAT16": cftdev.Float16, "f8e5m2": cftdev.Float8E5M2} {
		got, err := ParseDType(name)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for name, want := range map[string]collectives.Op{"PROD": collectives.Prod, "mulsum": collectives.ScaledSum(2)} {
		got, err := ParseOp(name)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	_, err := ParseDType("all")
	assert.ErrorContains(t, err, `dtype: unknown value "all"; use int8, `)
	_, err = ParseOp("")
	assert.ErrorContains(t, err, `op: unknown value ""; use sum, `)
}
