package main

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/weft-gpu/weft/tuning"
	"github.com/weft-gpu/weft/tuning/costmodel"
)

func measured(t *testing.T) (costmodel.Profile, dataset) {
	t.Helper()
	profile, err := costmodel.ProfileNamed("shared")
	require.NoError(t, err)
	data, err := load("testdata/shared.csv.gz", profile)
	require.NoError(t, err)
	return profile, data
}

// If this fails after a change to the plans, the geometry or the size rule, run "go generate ./tuning/costmodel".
func TestOnTheH200sTimingsTheModelMatchesTheRuleEverywhere(t *testing.T) {
	profile, data := measured(t)
	result, err := judge(profile, data)
	require.NoError(t, err)
	assert.Greater(t, result.overRule.count, 500)
	assert.Zero(t, result.untimed)
	assert.LessOrEqual(t, result.overRule.worst, tolerated, "%v", result)
	assert.Less(t, result.overRule.mean(), 1.0)
	assert.Less(t, result.overBest.mean(), 1.15)
	assert.Less(t, data.meanError(&profile, nearBest), 0.15)
}

func TestPruningKeepsAPlanWithinFivePercentOfTheBest(t *testing.T) {
	profile, data := measured(t)
	pruned := 0
	for _, p := range data {
		fastest, kept := math.Inf(1), math.Inf(1)
		for _, timing := range p.timings {
			fastest = min(fastest, profile.Predict(&timing.work, &timing.Launch))
		}
		for _, timing := range p.timings {
			if profile.Predict(&timing.work, &timing.Launch) <= tuning.DefaultPrune*fastest {
				kept = min(kept, timing.us)
			} else {
				pruned++
			}
		}
		assert.Less(t, kept, 1.05*p.best, "%v", p.call)
	}
	assert.Greater(t, pruned, data.timings()/10)
}

func TestTheFitRecoversAProfileFromItsOwnPredictions(t *testing.T) {
	truth, data := measured(t)
	data = data[:len(data)/4]
	for _, p := range data {
		p.best = math.Inf(1)
		for i := range p.timings {
			timing := &p.timings[i]
			timing.us = truth.Predict(&timing.work, &timing.Launch)
			p.best = min(p.best, timing.us)
		}
	}
	profile := startingProfile("shared")
	require.Greater(t, data.meanError(&profile, anyTime), 0.1)
	fit(&profile, data)
	assert.Less(t, data.meanError(&profile, anyTime), 0.02)
}
