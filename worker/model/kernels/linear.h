// One block multiplies 16 rows of the input by COLUMNS of the weight, on tensor cores. Its warps
// share out the inner dimension. A dot product may take its terms in any order, so a lane fills its
// fragments from 16 adjacent bytes, rather than from where the instruction's layout would.

__shared__ float partial[WARPS][16][COLUMNS + 1];

int rows = 1;
for (int axis = 0; axis < input_ndim - 1; axis++) rows *= input_shape[axis];
const int row = blockIdx.x * 16;
const int column = blockIdx.y * COLUMNS;
const int warp = threadIdx.y;
const int group = LANE / 4;
const int member = LANE % 4;

if ((size_t(input) | size_t(weight)) % 16 == 0) {
  const T* w = weight + size_t(column + group) * INNER;
  const T* x[2];
  UNROLL for (int i = 0; i < 2; i++) x[i] = input + min(row + 8 * i + group, rows - 1) * INNER;
  float sum[COLUMNS / 16][2][4] = {};
  for (int first = warp * DEPTH * 32 + member * 8; first < INNER; first += WARPS * DEPTH * 32) {
    uint4 a[DEPTH][COLUMNS / 8], b[DEPTH][2];  // all at once, to hide the memory's latency
    UNROLL for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int c = 0; c < COLUMNS / 8; c++) a[d][c] = read_once(w + 8 * c * INNER + first + 32 * d);
    }
    UNROLL for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int i = 0; i < 2; i++) b[d][i] = __ldg((const uint4*)(x[i] + first + 32 * d));
    }
    UNROLL for (int d = 0; d < DEPTH; d++) {
      UNROLL for (int c = 0; c < COLUMNS / 16; c++) {
        const uint4 low = a[d][2 * c], high = a[d][2 * c + 1];
        UNROLL for (int i = 0; i < 2; i++) {
          multiply_add(T(), sum[c][i], low.x, high.x, low.y, high.y, b[d][i].x, b[d][i].y);
          multiply_add(T(), sum[c][i], low.z, high.z, low.w, high.w, b[d][i].z, b[d][i].w);
        }
      }
    }
  }
  UNROLL for (int c = 0; c < COLUMNS / 16; c++) {
    UNROLL for (int j = 0; j < 8; j++) {
      const int own_row = j / 4 * 8 + 2 * member + j % 2;
      partial[warp][own_row][16 * c + j % 4 / 2 * 8 + group] = sum[c][j / 4][j % 4];
    }
  }
} else {  // a slice can start anywhere; slow, but rare
  for (int at = LANE; at < 16 * COLUMNS; at += 32) {
    const T* x = input + min(row + at / COLUMNS, rows - 1) * INNER;
    const T* w = weight + size_t(column + at % COLUMNS) * INNER;
    float sum = 0.0f;
    for (int i = warp; i < INNER; i += WARPS) sum += float(x[i]) * float(w[i]);
    partial[warp][at / COLUMNS][at % COLUMNS] = sum;
  }
}
__syncthreads();

for (int at = warp * 32 + LANE; at < min(16, rows - row) * COLUMNS; at += WARPS * 32) {
  const int own_row = row + at / COLUMNS;
  const int own_column = column + at % COLUMNS;
  float total = HAS_BIAS ? float(bias[own_column]) : 0.0f;
  UNROLL for (int i = 0; i < WARPS; i++) total += partial[i][at / COLUMNS][at % COLUMNS];
  UNROLL for (int i = 0; i < OUTPUTS; i++) {
    if (cuts[i] <= own_column && own_column < cuts[i + 1]) {
      outputs[i][own_row * (cuts[i + 1] - cuts[i]) + own_column - cuts[i]] = T(total);
    }
  }
}
