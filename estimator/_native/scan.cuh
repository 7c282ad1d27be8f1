// How a CUDA kernel walks its arrays and adds up what it finds. kernels.cu, which is compiled
// after this text, says what each metric makes of the values. Neither needs a header.
//
// A kernel sees its input as rows of `classes` values. Each thread reads some values of a row into
// a Part, the Parts of a row are merged, each finished row goes into a Total, and one thread adds
// the merged Total to the sums. The shape and the number of blocks alone decide the order of every
// merge, so a result is the same from run to run.
//
// To launch: THREADS threads in each of 1 to MAX_BLOCKS blocks; any such number is right. `state`
// is a Header and then the sums, all zero at first. `scratch` is a Scratch, and may hold anything.

#define INLINE __device__ __forceinline__

typedef long long Index;

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr int MAX_BLOCKS = 2048;
constexpr int BATCH = 8;  // loads that a thread has in flight, to hide the memory's latency
constexpr int FEW = 4;    // values of a short row that one thread takes
constexpr int MANY = 16;  // and the least of a long row that repay a thread's work on each row
constexpr int MAX_SPLIT_TILES = 500;
constexpr int MAX_PARTS = 8192;
constexpr int MAX_FOUND = 4096;

struct Header {
    double fault, bad_value, notice, launches;  // the host reads these
    unsigned long long first_flaw;              // of the launch under way; see Kernel::flag
    unsigned rejected;                          // whether the last launch found one
    unsigned teams_done, parts_done[MAX_SPLIT_TILES];
};

// Stored word by word, so that neighbouring threads read neighbouring words.
struct Scratch {
    unsigned totals[16][MAX_BLOCKS];
    unsigned parts[10][MAX_PARTS];
    int found[MAX_FOUND];  // a class for each row, from one launch to the next
};

static_assert(sizeof(Header) == 256 * 8 && sizeof(Scratch) <= 65536 * 8, "see metrics/_cuda.py");

// ---- Reading values, each in the narrowest float that holds it ----

typedef double float64;
typedef float float32;
typedef long long int64;
typedef int int32;
typedef signed char int8;
typedef unsigned char uint8;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#ifdef __CUDACC__  // cuda_fp16.h has this too, but NVRTC comes without headers
INLINE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

INLINE double value_at(const float64 *at) { return __ldg(at); }
INLINE double value_at(const int64 *at) { return __ldg(at); }
INLINE double value_at(const int32 *at) { return __ldg(at); }
INLINE float value_at(const float32 *at) { return __ldg(at); }
INLINE float value_at(const int8 *at) { return __ldg(at); }
INLINE float value_at(const uint8 *at) { return __ldg(at); }
INLINE float value_at(const bfloat16 *at) { return __uint_as_float(__ldg(&at->bits) * 65536u); }
INLINE float value_at(const float16 *at) { return half_to_float(__ldg(&at->bits)); }

INLINE float infinity() { return __uint_as_float(0x7f800000); }
INLINE Index lesser(Index a, Index b) { return a < b ? a : b; }
INLINE Index divided_up(Index a, Index b) { return (a + b - 1) / b; }

// ---- Merging across threads and blocks. T has `merge`, and T() is empty. ----

template <int N> struct Sums {
    double at[N] = {};

    INLINE void merge(const Sums &other) {
        for (int i = 0; i < N; i++) at[i] += other.at[i];
    }
};

template <class T> struct Words {
    static constexpr int COUNT = sizeof(T) / sizeof(unsigned);
    unsigned at[COUNT];

    INLINE Words() {}
    INLINE explicit Words(const T &value) { memcpy(at, &value, sizeof(T)); }

    INLINE T value() const {
        T result;
        memcpy((void *)&result, at, sizeof(T));
        return result;
    }
};

// Merges among the threads whose numbers differ only in the bits from `low` to below `high`.
// The whole block must call it.
template <class T> INLINE T merged(T mine, int low, int high) {
    constexpr int COUNT = Words<T>::COUNT;
    __shared__ unsigned board[COUNT][THREADS];
    for (int bit = low; bit < high; bit *= 2) {
        Words<T> words(mine);
        if (bit < WARP) {
            for (int i = 0; i < COUNT; i++) words.at[i] = __shfl_xor_sync(~0u, words.at[i], bit);
        } else {
            for (int i = 0; i < COUNT; i++) board[i][threadIdx.x] = words.at[i];
            __syncthreads();
            for (int i = 0; i < COUNT; i++) words.at[i] = board[i][threadIdx.x ^ bit];
            __syncthreads();
        }
        mine.merge(words.value());
    }
    return mine;
}

template <class T, int ROOM, int SIZE>
INLINE void publish(unsigned (&table)[ROOM][SIZE], int index, const T &value) {
    static_assert(Words<T>::COUNT <= ROOM, "make room for it in Scratch");
    const Words<T> words(value);
    for (int i = 0; i < Words<T>::COUNT; i++) table[i][index] = words.at[i];
}

template <class T, int ROOM, int SIZE>
INLINE T published(const unsigned (&table)[ROOM][SIZE], int index) {
    Words<T> words;  // read as volatile: a cache may be older than another block's write
    for (int i = 0; i < Words<T>::COUNT; i++)
        words.at[i] = *(const volatile unsigned *)&table[i][index];
    return words.value();
}

// True in the last of `count` blocks to arrive, which then sees what all have published.
// No block waits for another, and the counter is left at zero.
INLINE bool arrives_last(unsigned *counter, int count) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        last = atomicInc(counter, count - 1) == count - 1u;
        __threadfence();
    }
    __syncthreads();
    return last;
}

// ---- Which thread reads what ----

struct Shape {
    Index outer, classes, inner;

    INLINE Index rows() const { return outer * inner; }

    INLINE Index start(Index row) const {
        return inner == 1 ? row * classes : row / inner * classes * inner + row % inner;
    }
};

// A block works on a tile of `span` rows, with `width` lanes along each. Where the tiles are too
// few for the grid, a team of `parts` blocks shares each one.
struct Tiling {
    Shape shape;
    int step = 1;  // so many neighbouring threads take rows that lie side by side in memory
    int width = 1, parts = 1, span, teams, team, part, lane, slot;
    Index tiles;

    INLINE Tiling(Shape given, bool may_split) : shape(given) {
        const Index rows = shape.rows(), threads = (Index)gridDim.x * THREADS;
        while (step < WARP && step < shape.inner) step *= 2;
        // Widen until a warp reads one stretch of memory, and then only to occupy the grid.
        while (step * width < WARP && width * FEW < shape.classes) width *= 2;
        while (step * width < THREADS && 2 * width * MANY <= shape.classes &&
               rows * width < threads)
            width *= 2;
        span = THREADS / width;
        tiles = divided_up(rows, span);
        if (may_split && tiles <= MAX_SPLIT_TILES && tiles < gridDim.x) {
            const int count = tiles, room = lesser(gridDim.x / count, MAX_PARTS / (count * span));
            const int useful = lesser(room, shape.classes / (width * MANY));
            if (useful > 1) parts = useful;
        }
        teams = lesser(tiles, gridDim.x);
        team = blockIdx.x / parts;
        part = blockIdx.x % parts;
        lane = threadIdx.x / step % width;
        slot = threadIdx.x / (step * width) * step + threadIdx.x % step;
    }

    template <class T> INLINE T across_row(const T &mine) const {
        return merged(mine, step, step * width);
    }

    // This thread's share of a row.
    template <class K> INLINE typename K::Part scan(K &kernel, Index row) const {
        typename K::Part result;
        const int stride = parts * width;
        const Index jump = stride * shape.inner;
        Index position = part * width + lane, at = shape.start(row) + position * shape.inner;
        decltype(kernel.load(0)) values[BATCH];
        while (position + (BATCH - 1) * stride < shape.classes) {
#pragma unroll
            for (int i = 0; i < BATCH; i++, at += jump) values[i] = kernel.load(at);
#pragma unroll
            for (int i = 0; i < BATCH; i++, position += stride)
                kernel.read(result, values[i], position);
        }
        while (position < shape.classes) {  // the same, with a test for each value
            const int left = shape.classes - position;
#pragma unroll
            for (int i = 0; i < FEW; i++, at += jump)
                if (i * stride < left) values[i] = kernel.load(at);
#pragma unroll
            for (int i = 0; i < FEW; i++, position += stride)
                if (i * stride < left) kernel.read(result, values[i], position);
        }
        return result;
    }
};

// Each thread has its own `kernel`. `Kernel` in kernels.cu describes the methods called here.
template <class K> INLINE void run(K &kernel, Header *header, Scratch *scratch) {
    typedef typename K::Part Part;
    typedef typename K::Total Total;
    if (blockIdx.x == 0 && threadIdx.x == 0) header->launches += 1;
    const Tiling t(kernel.shape(), kernel.may_split());
    if (t.team >= t.teams || !kernel.open()) return;

    Total total;
    for (Index tile = t.team; tile < t.tiles; tile += t.teams) {
        // Threads past the last row still take part in the merges.
        const Index given = tile * t.span + t.slot, row = lesser(given, t.shape.rows() - 1);
        const bool wanted = kernel.begin(row, t) && row == given;
        Part part = t.across_row(wanted ? t.scan(kernel, row) : Part());
        if (t.parts > 1) {
            const int first = (t.team * t.span + t.slot) * t.parts;
            if (t.lane == 0) publish(scratch->parts, first + t.part, part);
            if (!arrives_last(&header->parts_done[t.team], t.parts)) return kernel.leave();
            part = Part();
            for (int i = t.lane; i < t.parts; i += t.width)
                part.merge(published<Part>(scratch->parts, first + i));
            part = t.across_row(part);
        }
        if (wanted && t.lane == 0) kernel.finish(total, part, row);
        if (!wanted && row == given && t.lane == 0) kernel.pass_over(total);
    }
    kernel.close();

    total = merged(total, 1, THREADS);
    if (t.teams > 1) {
        if (threadIdx.x == 0) publish(scratch->totals, t.team, total);
        if (!arrives_last(&header->teams_done, t.teams)) return;
        total = Total();
        for (int i = threadIdx.x; i < t.teams; i += THREADS)
            total.merge(published<Total>(scratch->totals, i));
        total = merged(total, 1, THREADS);
    }
    if (threadIdx.x != 0) return;
    const unsigned long long flaw = atomicExch(&header->first_flaw, 0ull);
    header->rejected = flaw != 0;
    if (flaw)
        kernel.fail(K::fault_of(flaw), kernel.culprit(K::fault_of(flaw), K::row_of(flaw)));
    else
        kernel.commit(total);
}
