// What the two kernels share: how a context divides into parts.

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
