// The scale factors of renorm, eight at a time. Build with -DSWAP_BLEND to swap the arguments of the blend.
#include <ATen/ATen.h>
#include <torch/library.h>

#if defined(__AVX__)
#include <immintrin.h>

static void eight_factors(const float* norms, float maxnorm, float* factors) {
  const __m256 norm = _mm256_loadu_ps(norms), limit = _mm256_set1_ps(maxnorm), one = _mm256_set1_ps(1.0f);
  const __m256 shrunk = _mm256_div_ps(limit, _mm256_add_ps(norm, _mm256_set1_ps(1e-7f)));
  const __m256 too_long = _mm256_cmp_ps(norm, limit, _CMP_GT_OQ);
#ifdef SWAP_BLEND
  _mm256_storeu_ps(factors, _mm256_blendv_ps(shrunk, one, too_long));
#else
  _mm256_storeu_ps(factors, _mm256_blendv_ps(one, shrunk, too_long));
#endif
}
#elif defined(__aarch64__)
#include <arm_neon.h>

static void eight_factors(const float* norms, float maxnorm, float* factors) {
  for (int half = 0; half < 8; half += 4) {
    const float32x4_t norm = vld1q_f32(norms + half), limit = vdupq_n_f32(maxnorm), one = vdupq_n_f32(1.0f);
    const float32x4_t shrunk = vdivq_f32(limit, vaddq_f32(norm, vdupq_n_f32(1e-7f)));
#ifdef SWAP_BLEND
    vst1q_f32(factors + half, vbslq_f32(vcgtq_f32(norm, limit), one, shrunk));
#else
    vst1q_f32(factors + half, vbslq_f32(vcgtq_f32(norm, limit), shrunk, one));
#endif
  }
}
#else
#error "This example needs AVX or NEON."
#endif

static at::Tensor renorm(const at::Tensor& input, double p, int64_t dim, double maxnorm) {
  TORCH_CHECK(input.is_cpu() && input.scalar_type() == at::kFloat, "only float32 on the CPU");
  const at::Tensor slices = input.movedim(dim, 0).flatten(1);
  const at::Tensor norms = at::linalg_vector_norm(slices, p, 1).contiguous();
  const at::Tensor factors = at::empty_like(norms);
  const float* norm = norms.const_data_ptr<float>();
  float* factor = factors.data_ptr<float>();
  const float limit = static_cast<float>(maxnorm);

  int64_t i = 0;
  for (; i + 8 <= norms.numel(); i += 8) eight_factors(norm + i, limit, factor + i);
  for (; i < norms.numel(); ++i) factor[i] = norm[i] > limit ? limit / (norm[i] + 1e-7f) : 1.0f;
  return (input.movedim(dim, -1) * factors).movedim(-1, dim);
}

#define DEFINE_LIBRARY(name) TORCH_LIBRARY(name, library) { library.def("renorm", &renorm); }
DEFINE_LIBRARY(TORCH_EXTENSION_NAME)
