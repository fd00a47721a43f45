#include "crc32c.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define INSTRUCTION __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION() (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#define EXTEND_8(state, value) _mm_crc32_u64(state, value)
#define EXTEND_1(state, value) _mm_crc32_u8((uint32_t)(state), value)
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __clang__
#define INSTRUCTION __attribute__((target("crc")))
#define EXTEND_8(state, value) __builtin_arm_crc32cd((uint32_t)(state), value)
#define EXTEND_1(state, value) __builtin_arm_crc32cb((uint32_t)(state), value)
#else
#include <arm_acle.h>
#define INSTRUCTION __attribute__((target("+crc")))
#define EXTEND_8(state, value) __crc32cd((uint32_t)(state), value)
#define EXTEND_1(state, value) __crc32cb((uint32_t)(state), value)
#endif
#ifdef __APPLE__
#define HAS_INSTRUCTION() 1
#else
#include <sys/auxv.h>
#define HAS_INSTRUCTION() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif
#endif

#define POLYNOMIAL 0x82F63B78u

/* slices[k][b] is the state after the byte b and k zero bytes. */
static uint32_t slices[8][256];

uint32_t (*crc32c_extend)(uint32_t, const uint8_t *, size_t) = crc32c_by_table;

uint32_t crc32c_by_table(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = load64(data) ^ state;
        state = 0;
        for (int k = 0; k < 8; k++) state ^= slices[7 - k][(word >> 8 * k) & 255];
    }
    while (size--) state = slices[0][(state ^ *data++) & 255] ^ (state >> 8);
    return state;
}

#ifdef INSTRUCTION
/* The instruction takes three cycles but can start every cycle, so three lanes of the data run side by side. A CRC is
 * linear: lanes are joined by moving the earlier one's state past a lane of zeros, which `shifts` does by table. */
enum { WIDTHS = 3, WIDEST = 4096 };
static const size_t widths[WIDTHS] = {WIDEST, 192, 48};
static uint32_t shifts[WIDTHS][4][256];

static inline uint32_t shift(int level, uint32_t state) {
    return shifts[level][0][state & 255] ^ shifts[level][1][(state >> 8) & 255] ^
           shifts[level][2][(state >> 16) & 255] ^ shifts[level][3][state >> 24];
}

INSTRUCTION static uint32_t by_instruction(uint32_t start, const uint8_t *data, size_t size) {
    uint64_t state = start;
    for (int level = 0; level < WIDTHS && size >= 3 * widths[WIDTHS - 1]; level++) {
        const size_t width = widths[level];
        for (; size >= 3 * width; data += 3 * width, size -= 3 * width) {
            uint64_t second = 0, third = 0;
            for (size_t i = 0; i < width; i += 8) {
                state = EXTEND_8(state, load64(data + i));
                second = EXTEND_8(second, load64(data + width + i));
                third = EXTEND_8(third, load64(data + 2 * width + i));
            }
            state = shift(level, shift(level, (uint32_t)state) ^ (uint32_t)second) ^ third;
        }
    }
    for (; size >= 8; data += 8, size -= 8) state = EXTEND_8(state, load64(data));
    while (size--) state = EXTEND_1(state, *data++);
    return (uint32_t)state;
}

static void choose_instruction(void) {
    static const uint8_t zeros[WIDEST];
    if (!HAS_INSTRUCTION()) return;
    for (int level = 0; level < WIDTHS; level++)
        for (int bit = 0; bit < 32; bit++) {
            uint32_t moved = crc32c_by_table(1u << bit, zeros, widths[level]), *table = shifts[level][bit / 8];
            for (int low = 0, high = 1 << bit % 8; low < high; low++) table[high + low] = moved ^ table[low];
        }
    crc32c_extend = by_instruction;
}
#endif

__attribute__((constructor)) static void prepare(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? POLYNOMIAL : 0);
            slices[k][byte] = state;
        }
    }
#ifdef INSTRUCTION
    choose_instruction();
#endif
}
