// Package cpulist reads sets of CPUs from lists such as "0-31,64-95" and from affinity masks, and binds threads to them.
package cpulist

import (
	"fmt"
	"math/bits"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/utils/cpuset"
)

// Limit is the most CPUs that a Linux kernel can be built for.
const Limit = 8192

// Parse reads a list whose numbers rise and stay below Limit. cpuset alone would expand a range of any size.
func Parse(text string) (cpuset.CPUSet, error) {
	least := uint64(0)
	for part := range strings.SplitSeq(text, ",") {
		for number := range strings.SplitSeq(part, "-") {
			cpu, err := strconv.ParseUint(number, 10, 32)
			if text != "" && (err != nil || cpu < least || cpu >= Limit) {
				return cpuset.New(), fmt.Errorf("%.40q is not a rising list of CPUs below %d, such as 0-31,64-95", text, Limit)
			}
			least = cpu
		}
		least++
	}
	return cpuset.Parse(text)
}

// FromMask returns the CPUs of an affinity mask.
func FromMask[Word ~uint | ~uint64](mask []Word) cpuset.CPUSet {
	var cpus []int
	for cpu := range min(len(mask)*bits.UintSize, Limit) {
		if mask[cpu/bits.UintSize]>>(cpu%bits.UintSize)&1 != 0 {
			cpus = append(cpus, cpu)
		}
	}
	return cpuset.New(cpus...)
}

// Allowed returns the CPUs that the calling thread may run on.
func Allowed() (cpuset.CPUSet, error) {
	mask := unix.NewCPUSet(Limit) // The kernel refuses a mask that is shorter than its own.
	err := unix.SchedGetaffinityDynamic(0, mask)
	return FromMask(mask), os.NewSyscallError("sched_getaffinity", err)
}

// Bind keeps the calling thread, and the processes that it starts, to these CPUs until restore is called. The
// goroutine must be locked to the thread.
func Bind(cpus cpuset.CPUSet) (restore func(), err error) {
	before, err := Allowed()
	if err != nil {
		return nil, err
	}
	return func() { _ = setAffinity(before) }, setAffinity(cpus) // The kernel has just given the earlier set.
}

func setAffinity(cpus cpuset.CPUSet) error {
	mask := unix.NewCPUSet(Limit)
	for _, cpu := range cpus.UnsortedList() {
		mask.Set(cpu)
	}
	return os.NewSyscallError("sched_setaffinity", unix.SchedSetaffinityDynamic(0, mask))
}
