// Sums the last dim of a float32 tensor, eight lanes at a time, as a vectorised kernel would.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

namespace {

constexpr int64_t kLanes = 8;

// The bug: the loop drops the elements that do not fill a last vector.
float sum_draft(const float* row, int64_t length) {
  float lanes[kLanes] = {};
  for (int64_t start = 0; start + kLanes <= length; start += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += row[start + lane];
  }
  float total = 0;
  for (float lane : lanes) total += lane;
  return total;
}

float sum_fixed(const float* row, int64_t length) {
  float total = sum_draft(row, length);
  for (int64_t i = length - length % kLanes; i < length; ++i) total += row[i];
  return total;
}

template <float (*sum)(const float*, int64_t)>
at::Tensor row_sum(const at::Tensor& x) {
  TORCH_CHECK(x.dim() > 0, "x must have a dim to sum");
  TORCH_CHECK(x.scalar_type() == at::kFloat, "x must be float32");
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  at::Tensor out = at::empty(x.sizes().slice(0, x.dim() - 1), x.options());
  const int64_t length = x.size(-1);
  const float* rows = x.const_data_ptr<float>();
  float* totals = out.mutable_data_ptr<float>();
  for (int64_t i = 0; i < out.numel(); ++i) totals[i] = sum(rows + i * length, length);
  return out;
}

}  // namespace

TORCH_LIBRARY(example_cpp, m) {
  m.def("row_sum_draft(Tensor x) -> Tensor");
  m.def("row_sum(Tensor x) -> Tensor");
}

TORCH_LIBRARY_IMPL(example_cpp, CPU, m) {
  m.impl("row_sum_draft", row_sum<sum_draft>);
  m.impl("row_sum", row_sum<sum_fixed>);
}
