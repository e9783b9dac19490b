package tuning

var sharedProfile = Profile{Name: "shared", Ranks: 8, Doubt: 0.1}
