package tuning

var cpuProfile = Profile{Name: "cpu", Ranks: 8, Doubt: 0.1}
