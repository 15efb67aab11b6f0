// Matrix products through the CBLAS that Paddle ships.
#pragma once

#include <string>

namespace paddle_moe::cpu {

// Must come before any product. Linking would fix the path, or share its symbols with NumPy's BLAS.
void LoadBlas(const std::string& path);

template <typename Real>
struct Matrix {
  const Real* data;
  int rows;
  int columns;
  bool transposed = false;  // Stored as [columns, rows].

  Matrix Transposed() const { return {data, columns, rows, !transposed}; }
  int Stride() const { return transposed ? rows : columns; }
};

// c = a @ b, or c += a @ b
template <typename Real>
void Multiply(Matrix<Real> a, Matrix<Real> b, Real* c, bool accumulate);

}  // namespace paddle_moe::cpu
