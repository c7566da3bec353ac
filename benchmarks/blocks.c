// A plugin for QEMU 7.2. Whenever the guest calls getppid, it prints a JSON line of the blocks of code that ran since
// the last call, each as its count and its bytes in hexadecimal. Its one argument is log=FILE.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The part of QEMU's interface that this uses. Debian has no package with the header.
typedef struct qemu_plugin_tb Translation;
typedef struct qemu_plugin_insn Instruction;
size_t qemu_plugin_tb_n_insns(const Translation *);
Instruction *qemu_plugin_tb_get_insn(const Translation *, size_t index);
const void *qemu_plugin_insn_data(const Instruction *);
void qemu_plugin_register_vcpu_tb_exec_inline(Translation *, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, Translation *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*)(uint64_t, unsigned, int64_t));
int qemu_plugin_version = 1;

#define ADD 0
#define GETPPID 173
#define INSTRUCTION_BYTES 4
#define MOST_BLOCKS (1 << 22)

static uint64_t runs[MOST_BLOCKS];
static char *codes[MOST_BLOCKS];
static size_t block_count;
static FILE *log_file;

static void watch(uint64_t id, Translation *block) {
    if (block_count == MOST_BLOCKS) abort();
    size_t instructions = qemu_plugin_tb_n_insns(block);
    char *text = codes[block_count] = malloc(2 * INSTRUCTION_BYTES * instructions + 1);
    for (size_t index = 0; index < instructions; index++) {
        const uint8_t *bytes = qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, index));
        text += sprintf(text, "%02x%02x%02x%02x", bytes[0], bytes[1], bytes[2], bytes[3]);
    }
    qemu_plugin_register_vcpu_tb_exec_inline(block, ADD, &runs[block_count++], 1);
}

static void report(uint64_t id, unsigned core, int64_t call) {
    if (call != GETPPID) return;
    const char *separator = "";
    fputs("[", log_file);
    for (size_t index = 0; index < block_count; index++) {
        if (!runs[index]) continue;
        fprintf(log_file, "%s[%llu,\"%s\"]", separator, (unsigned long long)runs[index], codes[index]);
        runs[index] = 0;
        separator = ",";
    }
    fputs("]\n", log_file);
    fflush(log_file);
}

int qemu_plugin_install(uint64_t id, const void *about, int count, char **arguments) {
    log_file = fopen(arguments[0] + strlen("log="), "w");
    qemu_plugin_register_vcpu_tb_trans_cb(id, watch);
    qemu_plugin_register_vcpu_syscall_cb(id, report);
    return log_file == NULL;
}
