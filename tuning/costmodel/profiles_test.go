package costmodel_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/weft-gpu/weft/tuning/costmodel"
)

func TestEachMachineTakesTheNearestProfile(t *testing.T) {
	for machine, want := range map[[2]int]string{
		{0, 1}: "cpu", {90, 1}: "shared", {80, 8}: "a100", {120, 2}: "a100", {90, 2}: "h100", {100, 8}: "b200", {103, 72}: "nvl72",
	} {
		assert.Equal(t, want, costmodel.ProfileFor(machine[0], machine[1]).Name)
	}
}
