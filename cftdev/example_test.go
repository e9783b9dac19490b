package cftdev_test

import (
	"context"
	"fmt"
	"log"

	"github.com/weft-gpu/weft/cftdev"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	dev, err := cftdev.Open("auto")
	check(err)
	s, err := dev.NewStream()
	check(err)
	x, err := dev.Alloc(cftdev.Float32, 4)
	check(err)

	// These two calls only queue work.
	check(cftdev.Upload(s, x, []float32{1, 2, 3, 4}))
	check(cftdev.Copy(s, x.Slice(2, 4), x.Slice(0, 2)))

	host := make([]float32, x.Len())
	check(cftdev.Download(s, host, x))
	fmt.Println(host)

	check(dev.Close()) // frees the stream and the buffer too
	// Output: [1 2 1 2]
}

func ExampleStream_Capture() {
	dev, err := cftdev.Open("auto")
	check(err)
	s, err := dev.NewStream()
	check(err)
	in, err := dev.Alloc(cftdev.Int32, 1)
	check(err)
	out, err := dev.Alloc(cftdev.Int32, 1)
	check(err)

	graph, err := s.Capture(func() error { return cftdev.Copy(s, out, in) })
	check(err)

	host := make([]int32, 1)
	for step := range int32(3) {
		check(cftdev.Upload(s, in, []int32{10 * step}))
		check(graph.Launch(s))
		check(cftdev.Download(s, host, out))
		fmt.Println(host[0])
	}
	check(dev.Close())
	// Output:
	// 0
	// 10
	// 20
}

func ExampleStream_WaitEvent() {
	dev, err := cftdev.Open("auto")
	check(err)
	producer, err := dev.NewStream()
	check(err)
	consumer, err := dev.NewStream()
	check(err)
	ready, err := dev.NewEvent()
	check(err)
	x, err := dev.Alloc(cftdev.Int64, 2)
	check(err)

	check(cftdev.Upload(producer, x, []int64{7, 0}))
	check(producer.Record(ready))
	check(consumer.WaitEvent(ready))
	check(cftdev.Copy(consumer, x.Slice(1, 2), x.Slice(0, 1)))
	check(consumer.Sync(context.Background()))

	host := make([]int64, 2)
	check(cftdev.Download(producer, host, x))
	fmt.Println(host)
	check(dev.Close())
	// Output: [7 7]
}

func ExampleDevice_WrapBuffer() {
	dev, err := cftdev.Open("auto")
	check(err)
	s, err := dev.NewStream()
	check(err)
	floats, err := dev.Alloc(cftdev.Float32, 1)
	check(err)
	check(cftdev.Upload(s, floats, []float32{1}))

	// The pointer could as well come from other CUDA code.
	bits, err := dev.WrapBuffer(floats.Ptr(), cftdev.Int32, 1)
	check(err)

	host := make([]int32, 1)
	check(cftdev.Download(s, host, bits))
	fmt.Printf("%#x\n", host[0])
	check(dev.Close())
	// Output: 0x3f800000
}
