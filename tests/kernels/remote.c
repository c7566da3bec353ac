/* Serves kernel calls over standard input and output, so that Python can test a build for another CPU.
 *
 * A request is "path kernel inner first arrays\n", then "count item_size writable\n" and the bytes for each array.
 * The reply is a line with the fault, or an empty line and the bytes of each writable array.
 */
#include <stdio.h>
#include <stdlib.h>

#include "call.h"

static void read_array(kernel_array *array) {
    char line[64];
    int writable;
    if (!fgets(line, sizeof line, stdin)) abort();
    if (sscanf(line, "%zu %zu %d", &array->count, &array->item_size, &writable) != 3) abort();
    array->writable = writable;
    array->data = malloc(array->count * array->item_size);
    if (fread(array->data, array->item_size, array->count, stdin) != array->count) abort();
}

int main(void) {
    for (size_t index = 0; path_name(index); index++) printf("%s ", path_name(index));
    puts("");
    char line[256], path[64], name[64];
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin)) {
        kernel_call call;
        int fields = sscanf(line, "%63s %63s %zu %zu %zu", path, name, &call.inner, &call.first, &call.array_count);
        if (fields != 5) abort();
        for (size_t index = 0; index < call.array_count; index++) read_array(&call.arrays[index]);
        const char *signature;
        kernel_function kernel = find_kernel(path, name, &signature);
        const char *fault = kernel ? check_call(signature, &call) : "there is no such kernel";
        if (!fault && call.arrays[0].count) kernel(&call);
        puts(fault ? fault : "");
        for (kernel_array *array = call.arrays; array < call.arrays + call.array_count; array++) {
            if (!fault && array->writable) fwrite(array->data, array->item_size, array->count, stdout);
            free(array->data);
        }
    }
    return 0;
}
