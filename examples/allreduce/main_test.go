package main

func Example() {
	main()
	// Output:
	// rank 0: [4 6 14]
	// rank 1: [4 6 14]
	// rank 2: [4 6 14]
	// rank 3: [4 6 14]
}
