/* What the binding and the kernels share. Nothing but module.c knows about Python. */
#ifndef QTOOL_CALL_H
#define QTOOL_CALL_H

#include <fenv.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address, ahead) __builtin_prefetch((const void *)((uintptr_t)(address) + (ahead)))
#else
#define INLINE static __forceinline
#define PREFETCH(address, ahead) (void)0
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define HAS_X86_PATHS
#elif defined(__GNUC__) && defined(__AARCH64EL__)
#define HAS_NEON_PATH
#endif

/* Adding the number just below one half and truncating rounds ties away from zero. One half itself would not. */
#define BELOW_HALF_F32 0x1.fffffep-2f

/* Bytes. The CPU's own prefetching falls behind once a loop does more than a few operations on each vector. */
enum { READ_AHEAD = 2048, CACHE_LINE = 64 };

enum { LARGEST_BLOCK = 64, MOST_PARAMETERS = 9, MOST_ARRAYS = 2 + MOST_PARAMETERS };

typedef struct {
    void *data;
    size_t count, item_size;
    bool writable;
} kernel_array;

typedef struct {
    kernel_array arrays[MOST_ARRAYS];
    size_t array_count;
    /* Element i of an element-wise call belongs to channel (first + i) / inner, modulo the channels. */
    size_t inner, first;
} kernel_call;

/* A kernel allocates nothing, and relies on check_call having accepted its call. */
typedef void (*kernel_function)(const kernel_call *);

/* Each in the order of table.h. */
extern const kernel_function scalar_kernels[], avx2_kernels[], avx512_kernels[], neon_kernels[];

/* The names of the paths that this CPU can run, fastest first, then NULL. */
const char *path_name(size_t index);

/* NULL if there is no such kernel or path. */
kernel_function find_kernel(const char *path, const char *name, const char **signature);

/* NULL if the call fits the signature, else what is wrong with it. */
const char *check_call(const char *signature, const kernel_call *call);

#endif
