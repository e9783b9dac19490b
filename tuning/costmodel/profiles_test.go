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

func TestEveryProfilesFiguresAreInRange(t *testing.T) {
	for _, p := range costmodel.Profiles() {
		figures := append(p.Margin[:], p.PerRank, p.GeneralStep, p.General, p.CacheBytes, p.MailCacheBytes, p.LinkRate, p.SwitchRate)
		for _, c := range []costmodel.Costs{p.Specialised, p.Direct, p.Packet, p.Counted, p.Bulk} {
			figures = append(figures, c.Launch, c.Exchange, c.Step, c.Signal, c.Crowding, c.Round, c.CTARate, c.CacheRate, c.MemoryRate, c.Polling)
		}
		for _, figure := range figures {
			assert.True(t, figure >= 0 && figure <= 1e15, "%s has a figure of %v", p.Name, figure)
		}
	}
}
