// One thread joins one element of one head's parts. Parts past the context were never written.

const int element = GRID_X;
const int head = GRID_Y;
const int query = GRID_Z;
if (element >= VALUE_DIM) return;

const int length = ends[query] - first_seen(ends[query], WINDOW);
const int size = part_size(length, tops_shape[2]);
const int used = (length + size - 1) / size;
const size_t at = size_t(query * QUERY_HEADS + head) * tops_shape[2];

// A sink is a score that takes its share of the softmax and has no value.
const float sink = HAS_SINKS ? float(sinks[head]) * LOG2_E : LOWEST;
float highest = sink;
for (int part = 0; part < used; part++) highest = MAX(highest, tops[at + part]);

float total = EXP2(sink - highest);
float sum = 0.0f;
for (int part = 0; part < used; part++) {
  const float weight = EXP2(tops[at + part] - highest);
  total += weight * totals[at + part];
  sum += weight * sums[(at + part) * VALUE_DIM + element];
}
output[size_t(query * QUERY_HEADS + head) * VALUE_DIM + element] = T(sum / total);
