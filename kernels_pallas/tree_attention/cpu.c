// Tree attention over a float32 cache, read in place. Shapes are named in `batch.py`.
//
// A query absorbs the positions that it sees in order, a block at a time, and skips the others. So a node's result is
// the same to the bit whether it is prefilled, decoded, or verified in any tree.
#include "../cpu/ffi.h"
#include "../cpu/threads.h"
#include "../cpu/vector.h"

#define BLOCK_SLOTS 32
#define TASK_ROWS 32
#define MASKED -1e30f

typedef struct {
    const float *queries, *cache;
    const int32_t *page_table, *sequence, *prefix, *ancestors, *start;
    float *outputs;
    int64_t kv_heads, rows, head_dim, pages, page_size, table_width, tile_nodes, mask_words;
} Attention;

// One query's online softmax. Its weighted values are kept in its output.
typedef struct {
    int64_t position;  // the next to look at
    float peak, total;
} Running;

// Lists the keys of the next positions that the node in `place` sees, and returns how many there are.
static int next_keys(const Attention *attention, int64_t place, int64_t head, Running *running, const float **keys) {
    const int64_t prefix = attention->prefix[place], size = attention->page_size, width = 2 * attention->head_dim;
    const int64_t sequence = attention->sequence[place / attention->tile_nodes];
    const int32_t *table = attention->page_table + sequence * attention->table_width;
    const uint32_t *ancestors = (const uint32_t *)attention->ancestors + place * attention->mask_words;
    int64_t end = prefix, position = running->position;
    for (int64_t word = 0; word < attention->mask_words; word++)
        if (ancestors[word]) end = prefix + 32 * (word + 1) - __builtin_clz(ancestors[word]);
    end = least(end, attention->table_width * size);

    int count = 0;
    for (int64_t column = position / size; position < end && count < BLOCK_SLOTS; column++) {
        const int64_t page = least((uint32_t)table[column], attention->pages - 1);
        const float *key = attention->cache + ((page * attention->kv_heads + head - column) * size + position) * width;
        for (const int64_t stop = least(end, (column + 1) * size); position < stop && count < BLOCK_SLOTS; position++) {
            const int64_t bit = position - prefix;
            if (bit < 0 || ancestors[bit >> 5] >> (bit & 31) & 1) keys[count++] = key;
            key += width;
        }
    }
    running->position = position;
    return count;
}

// The products of a query with LANES keys.
INLINE Floats score(const float *query, const float **keys, int64_t head_dim) {
    Floats sums[LANES];
    UNROLLED for (int key = 0; key < LANES; key++) sums[key] = splat(0);
    for (int64_t at = 0; at < head_dim; at += LANES) {
        const Floats part = load(query + at);
        UNROLLED for (int key = 0; key < LANES; key++) sums[key] = multiply_add(part, load(keys[key] + at), sums[key]);
    }
    return lane_sums(sums);
}

// Scales `vectors` of the output by `shrink`, and adds the values that lie `offset` after each key.
INLINE void add_values(float *output, float shrink, const float *weights, const float **keys, int count, int64_t offset,
                       int vectors) {
    Floats sums[8];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = splat(0);
    for (int key = 0; key < count; key++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[v] = multiply_add(splat(weights[key]), load(keys[key] + offset + v * LANES), sums[v]);
    UNROLLED for (int v = 0; v < vectors; v++) store(output + v * LANES, load(output + v * LANES) * shrink + sums[v]);
}

static void absorb(Running *running, const float *query, const float **keys, int count, int64_t head_dim,
                   float *output) {
    const int padded = (int)divide_up(count, LANES) * LANES;
    const float scale = 1 / __builtin_sqrtf((float)head_dim);
    float weights[BLOCK_SLOTS], peak = running->peak;
    for (int key = count; key < padded; key++) keys[key] = keys[0];
    for (int key = 0; key < padded; key += LANES) store(weights + key, score(query, keys + key, head_dim) * scale);
    for (int key = 0; key < count; key++) peak = weights[key] > peak ? weights[key] : peak;
    for (int key = count; key < padded; key++) weights[key] = MASKED;

    Floats totals = splat(0);
    for (int key = 0; key < padded; key += LANES) {
        const Floats exponentials = exp_of_negative(load(weights + key) - peak);
        store(weights + key, exponentials);
        totals += exponentials;
    }
    const float shrink = peak > running->peak ? exp_of_negative(splat(running->peak - peak))[0] : 1;
    running->peak = peak;
    running->total *= shrink;
    UNROLLED for (int lane = 0; lane < LANES; lane++) running->total += totals[lane];

    int64_t at = 0;
    for (; at + 8 * LANES <= head_dim; at += 8 * LANES)
        add_values(output + at, shrink, weights, keys, count, head_dim + at, 8);
    for (; at + 4 * LANES <= head_dim; at += 4 * LANES)
        add_values(output + at, shrink, weights, keys, count, head_dim + at, 4);
    for (; at < head_dim; at += LANES) add_values(output + at, shrink, weights, keys, count, head_dim + at, 1);
}

// A task: some rows of one tile and KV head. They take turns on each block, which stays in the cache meanwhile.
static void attend_rows(const void *context, int64_t task) {
    const Attention *attention = context;
    const int64_t head_dim = attention->head_dim, group = attention->rows / attention->tile_nodes;
    const int64_t bands = divide_up(attention->rows, TASK_ROWS), first = task % bands * TASK_ROWS;
    const int64_t head = task / bands % attention->kv_heads, tile = task / bands / attention->kv_heads;
    const int64_t rows = least(TASK_ROWS, attention->rows - first);
    const int64_t offset = (task / bands * attention->rows + first) * head_dim;
    const float *queries = attention->queries + offset;
    float *outputs = attention->outputs + offset;

    Running running[TASK_ROWS];
    int64_t places[TASK_ROWS];
    memset(outputs, 0, rows * head_dim * sizeof(float));
    for (int row = 0; row < rows; row++) {
        places[row] = tile * attention->tile_nodes + (first + row) / group;
        const int64_t start = attention->start ? attention->start[places[row]] : 0;
        running[row] = (Running){.position = start > 0 ? start : 0, .peak = MASKED};
    }
    for (bool has_more = true; has_more;) {
        const float *keys[BLOCK_SLOTS];
        has_more = false;
        for (int row = 0, count = 0; row < rows; row++) {
            // The heads of a GQA group see the same keys.
            if (!row || places[row] != places[row - 1])
                count = next_keys(attention, places[row], head, &running[row], keys);
            if (count) absorb(&running[row], queries + row * head_dim, keys, count, head_dim, outputs + row * head_dim);
            has_more |= count == BLOCK_SLOTS;
        }
    }
    for (int row = 0; row < rows; row++) {
        const float total = running[row].total == 0 ? 1 : running[row].total;
        for (float *at = outputs + row * head_dim; at < outputs + (row + 1) * head_dim; at += LANES)
            store(at, load(at) / total);
    }
}

// Takes the packed queries, the cache, and then these of `Tiles`: num_live, page_table, sequence, prefix, ancestors
// and any start.
XLA_FFI_Error *spectre_tree_attention(XLA_FFI_CallFrame *frame) {
    if (answered_version_query(frame)) return NULL;
    const XLA_FFI_Buffer *queries = argument(frame, 0), *cache = argument(frame, 1), *ancestors = argument(frame, 6);
    const int64_t live = least(queries->dims[0], *(const int32_t *)argument(frame, 2)->data);
    const Attention attention = {
        .queries = queries->data,
        .cache = cache->data,
        .page_table = argument(frame, 3)->data,
        .sequence = argument(frame, 4)->data,
        .prefix = argument(frame, 5)->data,
        .ancestors = ancestors->data,
        .start = frame->args.size > 7 ? argument(frame, 7)->data : NULL,
        .outputs = result(frame, 0)->data,
        .kv_heads = queries->dims[1],
        .rows = queries->dims[2],
        .head_dim = queries->dims[3],
        .pages = cache->dims[0],
        .page_size = cache->dims[2],
        .table_width = argument(frame, 3)->dims[1],
        .tile_nodes = ancestors->dims[1],
        .mask_words = ancestors->dims[2],
    };
    parallel_for(attend_rows, &attention, live * attention.kv_heads * divide_up(attention.rows, TASK_ROWS));
    return NULL;
}
