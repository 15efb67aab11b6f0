#include "kernels/cpu/blas.h"

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>

namespace paddle_moe::cpu {
namespace {

// Paddle's wheels carry these libraries but not their headers. float32 goes to oneDNN, because the
// MKL in them passes over the wide instructions of AMD processors.
int (*dnnl_sgemm)(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, float alpha,
                  const float* a, int64_t lda, const float* b, int64_t ldb, float beta, float* c,
                  int64_t ldc);
void (*cblas_dgemm)(int layout, int transpose_a, int transpose_b, int m, int n, int k, double alpha,
                    const double* a, int lda, const double* b, int ldb, double beta, double* c,
                    int ldc);

template <typename Function>
void Load(const std::string& path, const char* name, Function& function) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  function = reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
  if (function) return;
  throw std::runtime_error("paddle_moe needs an x86-64 Paddle built with MKL and oneDNN: " +
                           std::string(dlerror()));
}

}  // namespace

void LoadBlas(const std::string& folder) {
  Load(folder + "/libdnnl.so.3", "dnnl_sgemm", dnnl_sgemm);
  Load(folder + "/libmklml_intel.so", "cblas_dgemm", cblas_dgemm);
}

void Multiply(Matrix<float> a, Matrix<float> b, float* c, bool accumulate) {
  const int status =
      dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', a.rows, b.columns, a.columns,
                 1, a.data, a.Stride(), b.data, b.Stride(), accumulate, c, b.columns);
  if (status != 0)
    throw std::runtime_error("dnnl_sgemm failed with status " + std::to_string(status));
}

void Multiply(Matrix<double> a, Matrix<double> b, double* c, bool accumulate) {
  constexpr int kRowMajor = 101, kAsStored = 111, kTransposed = 112;
  cblas_dgemm(kRowMajor, a.transposed ? kTransposed : kAsStored,
              b.transposed ? kTransposed : kAsStored, a.rows, b.columns, a.columns, 1, a.data,
              a.Stride(), b.data, b.Stride(), accumulate, c, b.columns);
}

}  // namespace paddle_moe::cpu
