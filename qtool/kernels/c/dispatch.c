/* Finds kernels by name, and checks each call so that no kernel can touch memory outside its arrays. */
#include "call.h"

#ifdef HAS_X86_PATHS
#include <cpuid.h>

static bool has_avx2(void) {
    /* cpuid takes microseconds in a virtual machine, so it is asked once. Callers hold the GIL. */
    static int known = -1;
    if (known < 0) {
        unsigned a, b, c, d;
        known = __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    }
    return known;
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}
#endif

typedef struct {
    const char *name;
    const kernel_function *kernels;
} kernel_path;

static kernel_path usable_path(size_t index) {
#if defined(HAS_X86_PATHS)
    if (has_avx512() && index-- == 0) return (kernel_path){"avx512", avx512_kernels};
    if (has_avx2() && index-- == 0) return (kernel_path){"avx2", avx2_kernels};
#elif defined(HAS_NEON_PATH)
    if (index-- == 0) return (kernel_path){"neon", neon_kernels};
#endif
    return index == 0 ? (kernel_path){"scalar", scalar_kernels} : (kernel_path){NULL, NULL};
}

const char *path_name(size_t index) { return usable_path(index).name; }

kernel_function find_kernel(const char *path, const char *name, const char **signature) {
    static const struct {
        const char *name, *signature;
    } rows[] = {
#define KERNEL(name, signature) {#name, signature},
#include "table.h"
#undef KERNEL
    };
    for (size_t index = 0; path_name(index); index++) {
        if (strcmp(path_name(index), path) != 0) continue;
        for (size_t row = 0; row < sizeof rows / sizeof *rows; row++) {
            if (strcmp(rows[row].name, name) != 0) continue;
            *signature = rows[row].signature;
            return usable_path(index).kernels[row];
        }
    }
    return NULL;
}

static bool length_fits(char role, size_t count, const kernel_array *input) {
    switch (role) {
    case 'p': return count > LARGEST_BLOCK;
    case 'r': return input->count == 0 || (count > 0 && input->count % count == 0);
    case 's': return count == 1;
    case 'c': return count > 0 && count <= 1 << 24; /* Bin numbers must be exact in float32. */
    case 'a':
    case 'm':
    case 'w': return true; /* The kernel does no more than fits. */
    case 't': {
        size_t codes = (size_t)1 << (8 * input->item_size);
        return count > 0 && count % codes == 0 && input->count % (count / codes) == 0;
    }
    default: return count == input->count;
    }
}

const char *check_call(const char *signature, const kernel_call *call) {
    const kernel_array *array = call->arrays, *end = array + call->array_count;
    char previous_role = 0;
    for (const char *word = signature; *word; array++) {
        if (array == end) return "too few arrays";
        char role = *word++;
        bool sized = false;
        for (; *word && *word != ' '; word++) sized |= array->item_size == (size_t)(*word - '0');
        word += *word == ' ';
        if (!sized) return "an array has the wrong item size";
        if (array->count && (uintptr_t)array->data % array->item_size) return "an array is not aligned";
        if (strchr("yrcaw", role) && !array->writable) return "an output is read-only";
        if (!length_fits(role, array->count, call->arrays)) return "an array has the wrong length";
        if (role == previous_role && array->count != array[-1].count) return "two arrays differ in length";
        previous_role = role;
    }
    return array != end ? "too many arrays" : call->inner == 0 ? "inner must be positive" : NULL;
}
