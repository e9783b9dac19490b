// Weft's device header. A kernel written against it builds for every transport.
#pragma once

#include "weft/base.cuh"
#include "weft/block.cuh"
#include "weft/coop.cuh"
#include "weft/fence.cuh"
#include "weft/memory.cuh"
#include "weft/port.cuh"
#include "weft/queue.cuh"
#include "weft/wait.cuh"
