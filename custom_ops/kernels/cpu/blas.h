// Matrix products through the BLAS libraries that Paddle ships.
#pragma once

#include <string>

namespace paddle_moe::cpu {

// Must come before any product. Linking would fix the path, or share its symbols with NumPy's BLAS.
void LoadBlas(const std::string& folder);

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
void Multiply(Matrix<float> a, Matrix<float> b, float* c, bool accumulate);
void Multiply(Matrix<double> a, Matrix<double> b, double* c, bool accumulate);

}  // namespace paddle_moe::cpu
