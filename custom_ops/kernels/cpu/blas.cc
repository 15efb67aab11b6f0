#include "kernels/cpu/blas.h"

#include <dlfcn.h>

#include <stdexcept>

namespace paddle_moe::cpu {
namespace {

constexpr int kRowMajor = 101, kAsStored = 111, kTransposed = 112;

template <typename Real>
void (*gemm)(int layout, int transpose_a, int transpose_b, int m, int n, int k, Real alpha,
             const Real* a, int lda, const Real* b, int ldb, Real beta, Real* c, int ldc);

void* Found(void* result) {
  if (!result) throw std::runtime_error(std::string("cannot load Paddle's BLAS: ") + dlerror());
  return result;
}

}  // namespace

void LoadBlas(const std::string& path) {
  void* library = Found(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL));
  gemm<float> = reinterpret_cast<decltype(gemm<float>)>(Found(dlsym(library, "cblas_sgemm")));
  gemm<double> = reinterpret_cast<decltype(gemm<double>)>(Found(dlsym(library, "cblas_dgemm")));
}

template <typename Real>
void Multiply(Matrix<Real> a, Matrix<Real> b, Real* c, bool accumulate) {
  gemm<Real>(kRowMajor, a.transposed ? kTransposed : kAsStored,
             b.transposed ? kTransposed : kAsStored, a.rows, b.columns, a.columns, 1, a.data,
             a.Stride(), b.data, b.Stride(), accumulate, c, b.columns);
}

template void Multiply(Matrix<float>, Matrix<float>, float*, bool);
template void Multiply(Matrix<double>, Matrix<double>, double*, bool);

}  // namespace paddle_moe::cpu
