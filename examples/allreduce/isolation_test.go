package main

import _ "github.com/weft-gpu/weft/internal/testdev" // Keeps the user's tuning tables out of the test.
