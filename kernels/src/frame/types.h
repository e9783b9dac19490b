// The element types and reductions, as the host names them to a kernel.
#pragma once

// A type's number describes it, so that one piece of code can serve several: its width in bits, above
// that a float's fraction bits, and whether it has a sign.
enum { WEFT_WIDTH_MASK = 0xff, WEFT_FRACTION_SHIFT = 8, WEFT_FRACTION_MASK = 0x3f, WEFT_SIGNED = 0x8000 };

enum weft_type {
  WEFT_UINT8 = 8,
  WEFT_UINT32 = 32,
  WEFT_UINT64 = 64,
  WEFT_INT8 = WEFT_SIGNED | 8,
  WEFT_INT32 = WEFT_SIGNED | 32,
  WEFT_INT64 = WEFT_SIGNED | 64,
  WEFT_FLOAT8_E4M3 = WEFT_SIGNED | 3 << WEFT_FRACTION_SHIFT | 8,
  WEFT_FLOAT8_E5M2 = WEFT_SIGNED | 2 << WEFT_FRACTION_SHIFT | 8,
  WEFT_FLOAT16 = WEFT_SIGNED | 10 << WEFT_FRACTION_SHIFT | 16,
  WEFT_BFLOAT16 = WEFT_SIGNED | 7 << WEFT_FRACTION_SHIFT | 16,
  WEFT_FLOAT32 = WEFT_SIGNED | 23 << WEFT_FRACTION_SHIFT | 32,
  WEFT_FLOAT64 = WEFT_SIGNED | 52 << WEFT_FRACTION_SHIFT | 64,
};

enum weft_op {
  WEFT_SUM,
  WEFT_AVG,
  WEFT_MIN,
  WEFT_MAX,
  WEFT_PROD,
  WEFT_SCALED_SUM,
  WEFT_AND,
  WEFT_OR,
  WEFT_XOR,
};
