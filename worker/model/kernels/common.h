// What the two kernels share.

#define LOG2_E 1.44269504f
#define LOWEST (-3.0e38f)
#define MIN_PART 32
#define OWNS(i, count, dim) ((dim) % 32 == 0 || lane * (count) + (i) < (dim))

FUNCTION int first_seen(int end, int window) {
  return window > 0 && end > window ? end - window : 0;
}

FUNCTION int part_size(int length, int parts) {
  const int size = (length + parts - 1) / parts;
  return size > MIN_PART ? size : MIN_PART;
}

// A lane's elements of a vector in the pool: in one wide read where the sizes allow.
template <int DIM, typename T>
FUNCTION void load(THREAD float* out, const DEVICE T* vector, int lane) {
  constexpr int N = (DIM + 31) / 32;
  constexpr int BYTES = N * sizeof(T);
  struct alignas(BYTES % 16 == 0 ? 16 : BYTES & -BYTES) Elements {
    T at[N];
  };
  if (DIM % 32 == 0) {
    const Elements elements = ((const DEVICE Elements*)vector)[lane];
    UNROLL for (int i = 0; i < N; i++) out[i] = float(elements.at[i]);
  } else {
    UNROLL for (int i = 0; i < N; i++) out[i] = OWNS(i, N, DIM) ? float(vector[lane * N + i]) : 0.0f;
  }
}
