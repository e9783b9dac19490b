// What a stack of layers y = tanh(x · wᵀ) needs, beside a matrix product.
#include "model.cuh"

struct Activate {
  Span<float> y;
};

WEFT_KERNEL(activate, Activate, 128, 1) {
  eachThread(args.y.size(), [&](u32 i) { args.y.store(i, math::tanh(args.y.load(i))); });
}

struct ActivateBackward {
  Span<float> dy;
  Span<const float> y;
};

WEFT_KERNEL(activate_backward, ActivateBackward, 128, 1) {
  eachThread(args.y.size(),
             [&](u32 i) { args.dy.store(i, args.dy.load(i) * (1 - args.y.load(i) * args.y.load(i))); });
}

struct SquaredError {
  Span<float> loss, dy;
  Span<const float> y, target;
  float weight;
};

WEFT_KERNEL(squared_error, SquaredError, 128, 1) {
  const auto error = [&](u32 i) { return args.y.load(i) - args.target.load(i); };
  eachThread(args.y.size(), [&](u32 i) { args.dy.store(i, 2 * args.weight * error(i)); });
  eachWarp(1, [&](u32) {
    const float sum = sumOf(args.y.size(), [&](u32 i) { return error(i) * error(i); });
    if (Warp::rank() == 0) args.loss.store(0, args.loss.load(0) + args.weight * sum);
  });
}

struct Descend {
  Span<float> w;
  Span<const float> dw;
  float rate;
};

WEFT_KERNEL(descend, Descend, 128, 1) {
  eachThread(args.w.size(), [&](u32 i) { args.w.store(i, args.w.load(i) - args.rate * args.dw.load(i)); });
}
