// The element types and reductions, as the host names them to a kernel.
#pragma once

enum weft_type {
  WEFT_FLOAT32,
  WEFT_FLOAT16,
  WEFT_BFLOAT16,
  WEFT_FLOAT64,
  WEFT_INT32,
  WEFT_INT64,
  WEFT_UINT8
};
enum weft_op { WEFT_SUM, WEFT_AVG, WEFT_MIN, WEFT_MAX, WEFT_PROD, WEFT_SCALED_SUM, WEFT_AND, WEFT_OR, WEFT_XOR };
