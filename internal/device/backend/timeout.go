package backend

import (
	"cmp"
	"fmt"
	"os"
	"time"
)

// SetupTimeout returns the longest that setting up a transport waits for any one thing. The default outlasts a fabric
// manager that stalls for ten seconds.
func SetupTimeout() (time.Duration, error) {
	const variable, longest = "WEFT_SETUP_TIMEOUT", time.Hour
	text := cmp.Or(os.Getenv(variable), "15s")
	timeout, err := time.ParseDuration(text)
	if err != nil || timeout <= 0 || timeout > longest {
		return 0, fmt.Errorf("%s is %.80q: want a positive duration such as 30s, up to %v", variable, text, longest)
	}
	return timeout, nil
}
